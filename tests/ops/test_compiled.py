"""Long inputs under `torch.compile`."""

import pytest
import torch
from hypothesis import given, settings
from torch._dynamo.testing import CompileCounterWithBackend

from cases import assert_agrees, layers, results
from translution import AlphaTranslution, create_mixer
from translution.geometry import Geometry, Pairs
from translution.geometry import pairs as blocks
from translution.ops.relative import compiled, definition
from translution.ops.relative.definition import Problem

LENGTHS = range(1100, 2201, 100)


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Eager calls take the compiler's path, in blocks of four queries."""
    for name, value in {"UNBLOCKED_TOKENS": 3, "SMALLEST_BLOCK": 4, "LARGEST_BLOCK": 4}.items():
        monkeypatch.setattr(blocks, name, value)
    monkeypatch.setattr(compiled, "supports", lambda problem: not problem.need_weights)


@pytest.mark.parametrize(
    ("mixer", "causal", "padded"),
    [
        ("alpha:rank=1", True, False),
        ("translution:sharing=clip,radius=2", True, False),
        pytest.param("translution:sharing=log,radius=2", False, True, marks=pytest.mark.slow),
        pytest.param("alpha:rank=1,max_distance=9", True, True, marks=pytest.mark.slow),
        pytest.param("depthwise", True, True, marks=pytest.mark.slow),
    ],
)
def test_twelve_lengths_need_at_most_three_graphs(mixer, causal, padded):
    torch.compiler.reset()
    layer, counter = create_mixer(mixer, 4, 1, max(LENGTHS), causal=causal), CompileCounterWithBackend("aot_eager")
    traced = torch.compile(layer, fullgraph=True, backend=counter)
    for length in LENGTHS:
        x = torch.randn(1, length, 4, requires_grad=True)
        call = {"mask": torch.rand(1, length) < 0.9} if padded else {}
        call |= {} if causal else {"grid": (length,)}
        y = traced(x, **call)
        if length == LENGTHS[2]:
            inputs, expected = [x, *layer.parameters()], layer(x, **call)
            both = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in (y, expected))
            assert_agrees(*(dict(enumerate(found)) for found in both), 1e-4)
    assert counter.frame_count <= 3


@settings(max_examples=60)
@given(case=layers(batches=(1, 3)))
def test_the_op_equals_the_definition(tiny_blocks, case):
    layer, x, call = case
    expected = results(layer, x, "reference", torch.float64, **call)
    assert_agrees(results(layer, x, "native", torch.float64, **call), expected, 1e-11)


@pytest.mark.parametrize("shape", [(2, 1, 1, 11), (1, 2, 11, 11), (2, 2, 11, 1)])
def test_a_bias_gets_its_gradient(tiny_blocks, shape):
    geometry = Geometry.create(10, class_token=True, max_distance=1)
    x, tables, bias = inputs = [torch.randn(size).requires_grad_() for size in [(2, 11, 4), (3, 6, 4, 4), shape]]
    pairs = Pairs(geometry, geometry.all_pairs((10,)), None, bias)
    problem = Problem(pairs, 2, 0.5, None, None, None, x, x, x, *tables)
    found, expected = (
        torch.autograd.grad(path.attend(problem).per_pair.square().sum(), inputs, retain_graph=True)
        for path in (compiled, definition)
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_both_passes_drop_the_same_weights(tiny_blocks):
    layer, x = AlphaTranslution(4, 2, 9, causal=True, dropout=0.5).double(), torch.randn(1, 9, 4).double()

    def seeded(x):
        torch.manual_seed(0)
        return layer(x)

    assert torch.autograd.gradcheck(seeded, x.requires_grad_(), fast_mode=True)
    assert not torch.equal(layer(x), layer(x))


def test_autocast(tiny_blocks):
    layer, x = AlphaTranslution(8, 2, 9), torch.randn(2, 9, 8)
    expected = results(layer, x, "reference")
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
        assert_agrees(results(layer, x, "auto"), expected, 5e-2)


def test_inductor_keeps_every_op_out_of_cuda_graphs():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("translution::")]
    assert len(names) == 6
    for name in names:
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.translution, name.partition("::")[2]).default.tags
