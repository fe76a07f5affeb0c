"""The layers inside PyTorch's containers."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from translution import AlphaTranslution, AsMultiheadAttention, ChannelsFirst, Translution, create_mixer

MIXERS = ["translution", "alpha", "depthwise", "attention:position=rope", "performer"]


def twins(batch_first):
    """PyTorch's attention, and a full layer with its matrices in every row."""
    theirs = nn.MultiheadAttention(8, 2, bias=False, batch_first=batch_first, dtype=torch.float64)
    layer = Translution(8, 2, 6, dtype=torch.float64)
    with torch.no_grad():
        for table, weight in zip(
            (layer.q_table, layer.k_table, layer.v_table), theirs.in_proj_weight.chunk(3), strict=True
        ):
            table.copy_(weight.T)
        layer.out.weight.copy_(theirs.out_proj.weight)
        layer.out.bias.zero_()
    return AsMultiheadAttention(layer, batch_first=batch_first), theirs


@settings(max_examples=120)
@given(
    layout=st.sampled_from(["batch first", "tokens first", "unbatched"]),
    inputs=st.sampled_from(["xxx", "xmm", "xmn", "xxy"]),
    padding=st.booleans(),
    pairs=st.sampled_from([None, "shared", "per head"]),
    kind=st.sampled_from(["bool", "infinite", "bias"]),
    need_weights=st.booleans(),
    average=st.booleans(),
)
def test_with_equal_rows_it_is_multihead_attention(layout, inputs, padding, pairs, kind, need_weights, average):
    ours, theirs = twins(layout == "batch first")
    batch, keys = 1 if layout == "unbatched" else 3, 4 if inputs[1] == "x" else 6
    shaped = {"batch first": lambda x: x, "tokens first": lambda x: x.transpose(0, 1), "unbatched": lambda x: x[0]}[
        layout
    ]
    made = {name: shaped(torch.randn(batch, 4 if name in "xy" else 6, 8).double()) for name in "xymn"}

    def mask(*shape):
        out = (torch.rand(shape) < 0.3).index_fill(-1, torch.tensor(0), False)
        return out if kind == "bool" else (torch.randn(shape).double() * (kind == "bias")).masked_fill(out, -torch.inf)

    call = {"need_weights": need_weights, "average_attn_weights": average}
    call["key_padding_mask"] = mask(*[batch][: layout != "unbatched"], keys) if padding else None
    call["attn_mask"] = pairs and mask(*[batch * 2][: pairs == "per head"], 4, keys)
    (y, weights), (wanted, wanted_weights) = (module(*(made[n] for n in inputs), **call) for module in (ours, theirs))
    assert y.shape == wanted.shape and (weights is None) == (not need_weights)
    real = torch.ones(batch, 4, dtype=torch.bool)
    if inputs == "xxx" and padding:  # the layers zero a padded token's input, so its own output differs
        real = ~call["key_padding_mask"] if kind == "bool" else call["key_padding_mask"].isfinite()
    assert_close(y[shaped(real.view(batch, 4))], wanted[shaped(real.view(batch, 4))])
    if need_weights and real.all():
        assert_close(weights, wanted_weights)


def wrapped(mixer, batch_first, **options):
    return AsMultiheadAttention(create_mixer(mixer, 8, 2, 6, **options), batch_first=batch_first)


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("swapped", ["before", "after"])
def test_an_encoder_trains_and_evaluates(mixer, batch_first, swapped):
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)
    block.self_attn = wrapped(mixer, batch_first) if swapped == "before" else block.self_attn
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor")
        encoder = nn.TransformerEncoder(block, 2)
    for block in encoder.layers if swapped == "after" else ():
        block.self_attn = wrapped(mixer, batch_first)
    order = (lambda x: x) if batch_first else lambda x: x.transpose(0, 1)
    x, padding = torch.randn(2, 6, 8), torch.arange(6) >= torch.tensor([[4], [6]])

    y = order(encoder(order(x), src_key_padding_mask=padding))
    (y * torch.randn_like(y)).sum().backward()
    assert all(weight.grad.any() for weight in encoder.parameters() if weight.requires_grad)
    assert_close(y[:1, :4], order(encoder(order(x[:1, :4]))))
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients):
            assert_close(order(encoder.eval()(order(x), src_key_padding_mask=padding))[~padding], y[~padding])


@pytest.mark.parametrize("mixer", MIXERS[:4])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("causal", "blocked"), [(False, -torch.inf), (False, -1e9), (True, -torch.inf)])
def test_a_decoder_reads_neither_the_future_nor_padding(mixer, batch_first, causal, blocked):
    block = nn.TransformerDecoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)
    block.self_attn, block.multihead_attn = wrapped(mixer, batch_first, causal=causal), wrapped("alpha", batch_first)
    decoder, order = nn.TransformerDecoder(block, 2), (lambda x: x) if batch_first else lambda x: x.transpose(0, 1)

    def run(x, memory, padding=None):
        future = torch.full((x.shape[1],) * 2, blocked).triu(1)
        return order(decoder(order(x), order(memory), tgt_mask=future, memory_key_padding_mask=padding))

    x, memory = torch.randn(2, 5, 8), torch.randn(2, 6, 8, requires_grad=True)
    y = run(x, memory, torch.arange(6) >= torch.tensor([[4], [6]]))
    (y * torch.randn_like(y)).sum().backward()
    assert memory.grad[0, :4].any() and not memory.grad[0, 4:].any()
    with torch.no_grad():
        decoder.eval()
        assert_close(run(x[:1, :3], memory[:1, :4]), y[:1, :3])


def test_the_causal_hint_alone_is_enough_and_a_copy_compiles():
    attention, x = wrapped("depthwise", True), torch.randn(2, 6, 8)
    future = torch.ones(6, 6, dtype=torch.bool).triu(1)
    expected = attention(x, x, x, attn_mask=future)
    assert_close(attention(x, x, x, is_causal=True), expected)
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(attention), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, x, x, attn_mask=future, need_weights=False)[0], expected[0])


@pytest.mark.parametrize(
    ("mixer", "call", "message"),
    [
        ("alpha", {"key_padding_mask": torch.ones(6, 2).bool()}, r"key_padding_mask must have shape \(2, 6\)"),
        ("alpha", {"attn_mask": torch.ones(2, 6, 6).bool()}, r"attn_mask must have shape \(6, 6\) or \(4, 6, 6\)"),
        ("alpha", {"attn_mask": torch.ones(6, 6).long()}, "boolean or floating point"),
        ("depthwise", {"key": torch.ones(2, 6, 8)}, "takes no source"),
        ("fnet", {"key": torch.ones(2, 6, 8)}, "takes no source"),
        ("fnet", {"key_padding_mask": torch.ones(2, 6)}, "no scores to add a mask to"),
    ],
)
def test_a_wrong_call_is_named(mixer, call, message):
    x = torch.randn(2, 6, 8)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        wrapped(mixer, True)(**{"query": x, "key": x, "value": x} | call)


@pytest.mark.parametrize("mixer", ["alpha:sharing=clip,radius=1", "depthwise", "convs2s"])
@pytest.mark.parametrize("grid", [(5,), (2, 5), (3, 1, 2)])
def test_channels_first_on_another_size(mixer, grid):
    layer, x, mask = create_mixer(mixer, 8, 2, (2,) * len(grid)), torch.randn(2, 8, *grid), torch.rand(2, *grid) < 0.8
    expected = layer(x.movedim(1, -1).flatten(1, -2), mask=mask.flatten(1), grid=grid)
    assert_close(ChannelsFirst(layer)(x, mask), expected.unflatten(1, grid).movedim(-1, 1))


def test_channels_first_names_what_is_wrong():
    with pytest.raises(ValueError, match=r"\(batch, 8, \*grid\) with 2 axes"):
        ChannelsFirst(AlphaTranslution(8, 2, (3, 3)))(torch.ones(1, 3, 3, 8))
    with pytest.raises(ValueError, match="class_token=False"):
        ChannelsFirst(AlphaTranslution(8, 2, (3, 3), class_token=True))
    with pytest.raises(TypeError, match="got Linear"):
        ChannelsFirst(nn.Linear(8, 8))


@pytest.mark.slow
def test_the_unet_learns_and_runs_at_another_size(shared):
    example = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "unet_digits.py"))
    scores = example["main"]([str(shared / "data" / "mnist")])
    assert len(scores) == 2 and min(scores.values()) > 0.7


@pytest.mark.parametrize("mixer", ["translution", "alpha", "depthwise", "attention"])
@pytest.mark.parametrize("shape", [None, (6, 6), (4, 6, 6)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_masks_are_never_read_back(mixer, shape, dtype):
    """A meta tensor has no values, so a step that would stall a GPU raises here."""
    with torch.device("meta"):
        attention, x = AsMultiheadAttention(create_mixer(mixer, 8, 2, 6), batch_first=True), torch.empty(2, 6, 8)
        padding, pairs = torch.empty(2, 6, dtype=dtype), shape and torch.empty(shape, dtype=dtype)
    y, weights = attention(x, x, x, key_padding_mask=padding, attn_mask=pairs)
    assert (y.shape, weights.shape) == (x.shape, (2, 6, 6))
