"""Packed documents get the outputs and gradients that each gets alone, in every mixer that takes them."""

import pytest
import torch
from torch.testing import assert_close

from mixers.listed import EVERY, layer, tokens
from translution import TokenMixer, create_mixer
from translution.layers.core.cache import Cache
from translution.ops.relative import packed

OTHERS = [
    "alpha:sharing=log,radius=2,rope=true",
    "translution:relative=v,max_distance=3",
    "attention:max_distance=3",
    "dgcnn:taps=4,dilation=3",
]
SLOTS = ["alpha:sharing=absolute", "translution:sharing=wrap"]
TAKERS = [mixer for mixer in [*EVERY, *OTHERS] if create_mixer(mixer, 8, 2, 8, device="meta").takes_documents]
takers = pytest.mark.parametrize("mixer", TAKERS)

LENGTHS = [[1, 19, 2, 1, 17], [40], [33, 7]]


def ids_of(lengths):
    """They are not sorted, and come back."""
    return torch.stack([(5 - torch.arange(len(row)) % 2 * 9).repeat_interleave(torch.tensor(row)) for row in lengths])


def alone(mix, x, lengths, mask=None):
    def row(b):
        ends = torch.tensor([0, *lengths[b]]).cumsum(0).tolist()
        for span in map(slice, ends, ends[1:]):
            yield mix(x[b : b + 1, span], mask=None if mask is None else mask[b : b + 1, *[span] * (mask.ndim - 1)])

    return torch.cat([torch.cat([*row(b)], 1) for b in range(len(x))])


def assert_same(mix, x, found, expected, **tolerance):
    inputs, upstream = [x, *(p for p in mix.parameters() if p.requires_grad)], torch.randn_like(found)
    assert_close(found, expected, **tolerance)
    assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (found, expected)), **tolerance)


def test_which_mixers_take_documents():
    names = "attention alpha translution depthwise lightconv dynamicconv dilatedconv convs2s dgcnn performer"
    assert {mixer.partition(":")[0] for mixer in TAKERS} >= set(names.split())


@takers
@pytest.mark.parametrize(
    ("causal", "masked", "unpacks"),
    [
        (True, None, True),
        (True, "pairs", True),
        (False, "padding", True),
        (False, None, True),
        (True, "padding", False),
    ],
)
def test_each_document_is_as_alone(monkeypatch, mixer, causal, masked, unpacks):
    monkeypatch.setattr(packed, "FEWEST_TOKENS", 0 if unpacks else 40)
    mix, x = layer(mixer, 40, causal=causal), tokens(40, 3).requires_grad_()
    shape = {"padding": (3, 40), "pairs": (3, 40, 40)}.get(masked if masked in mix.supports else None)
    mask = shape and torch.rand(shape) < 0.8
    if masked == "pairs" and shape:
        mask |= torch.eye(40, dtype=torch.bool)
    if masked == "padding":
        mask[:, [0, 1, 20, 22, 23, 33]] = True  # a document of padding alone has no right answer
    assert_same(mix, x, mix(x, mask=mask, documents=ids_of(LENGTHS)), alone(mix, x, LENGTHS, mask))


@takers
def test_in_float32_with_some_queries_and_with_no_examples(mixer):
    mix, x = layer(mixer, 40, causal=True, dtype=torch.float32), tokens(40, 3).float().requires_grad_()
    ids = ids_of(LENGTHS).to(torch.int8)
    assert_same(mix, x, mix(x, documents=ids), alone(mix, x, LENGTHS), atol=2e-4, rtol=2e-4)
    with torch.no_grad():
        for span in [(39, 40), (18, 35)]:
            expected = alone(mix, x, LENGTHS)[:, slice(*span)]
            assert_close(mix(x, documents=ids, queries=span), expected, atol=1e-4, rtol=1e-4)
    assert mix(x[:0], documents=ids[:0]).shape == (0, 40, 8)


@pytest.mark.parametrize("mixer", ["attention", "depthwise", "near"])
@torch.no_grad()
def test_the_kernels_read_nothing_of_another_document(mixer):
    mix, x = layer(mixer, 40, causal=True, dtype=torch.float32), tokens(40, 3).float()
    x[0, 1:20] = torch.nan
    assert torch.equal(mix(x, documents=ids_of(LENGTHS)).isnan(), x.isnan())


@pytest.mark.parametrize("mixer", ["depthwise", "attention:position=convit", "alpha", "translution"])
def test_weights_and_the_reference(mixer):
    mix, x, ids = layer(mixer, 40, causal=True), tokens(40, 3).requires_grad_(), ids_of(LENGTHS)
    weights = mix.attention_weights(x, documents=ids)
    assert not weights[0, :, 20:, :20].any() and weights[1, :, 20:, :20].any()
    found, mix.backend = mix(x, documents=ids), "reference"
    assert_same(mix, x, found, mix(x, documents=ids))


@pytest.mark.parametrize(
    ("mixer", "lengths"),
    [
        *[(mixer, LENGTHS) for mixer in ("depthwise", "lightconv", "performer")],
        ("alpha:sharing=clip,radius=2", [[600, 430]]),
    ],
)
def test_compiled(mixer, lengths):
    torch.compiler.reset()
    mix, x = layer(mixer, 40, causal=True), tokens(sum(lengths[0]), len(lengths)).requires_grad_()
    compiled = torch.compile(mix, fullgraph=mixer != "performer", backend="aot_eager")
    assert_same(mix, x, compiled(x, documents=ids_of(lengths)), alone(mix, x, lengths))


@pytest.mark.parametrize("mixer", [mixer for mixer in [*EVERY, *SLOTS] if mixer not in TAKERS])
def test_the_others_refuse(mixer):
    with pytest.raises(ValueError, match="cannot keep packed documents apart"):
        layer(mixer)(tokens(), documents=ids_of([[8], [3, 5]]))


def test_a_mixer_of_ones_own_needs_only_to_say_so():
    class Mean(TokenMixer):
        supports, takes_documents = ("padding", "smaller"), True

        def mix(self, x, mask, grid):
            return (x.sum(1, keepdim=True) / (grid[0] if mask is None else mask.sum(1)[:, None, None])).expand_as(x)

    y = Mean(1, 1, 5)(torch.arange(5.0).view(1, 5, 1), documents=ids_of([[2, 3]]))
    assert y.flatten().tolist() == [0.5, 0.5, 3, 3, 3]


IDS = torch.zeros(2, 8, dtype=torch.long)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, {"documents": IDS.float()}, "tensor of integers"),
        ({}, {"documents": IDS.bool()}, "tensor of integers"),
        ({}, {"documents": IDS.tolist()}, "tensor of integers"),
        ({}, {"documents": IDS[0]}, r"shape \(2, 8\)"),
        ({}, {"documents": IDS.to("meta")}, "x's device"),
        ({}, {"source": tokens()}, "with a source"),
        ({"causal": True}, {"cache": Cache()}, "with a cache"),
        ({"grid": (2, 4)}, {}, "1-D grid"),
        ({"grid": 7, "class_token": True}, {}, "no class token"),
    ],
)
def test_a_wrong_call_is_named(options, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer("alpha", **options)(tokens(), **{"documents": IDS} | call)
