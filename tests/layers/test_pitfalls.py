"""Faults that users of similar libraries reported."""

import copy
import pickle

import pytest
import torch

from cases import assert_agrees, assert_matches_reference, results
from translution import AlphaTranslution, DepthwiseTranslution, Translution
from translution.layers.attention import Attention
from translution.layers.core.cache import Cache

relative = pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
every_kind = pytest.mark.parametrize("kind", [Translution, AlphaTranslution, DepthwiseTranslution, Attention])
fast_backends = pytest.mark.parametrize("backend", ["native", "torch"])


@every_kind
def test_a_query_with_no_keys_gives_zero(kind):
    layer, x = kind(8, 2, 4, causal=True), torch.randn(3, 4, 8)
    mask = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]]).bool()
    found = results(layer, x, "auto", mask=mask)
    assert all(tensor.isfinite().all() for tensor in found.values())
    torch.testing.assert_close(found["y"][~mask], layer.out.bias.expand(6, -1))
    torch.testing.assert_close(found["y"][2:], layer(x[2:]))
    assert layer.attention_weights(x, mask=mask)[0].count_nonzero() == 0


@every_kind
@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("filler", [1e4, torch.nan])
def test_padding_never_reaches_real_tokens(kind, filler, pairs):
    layer, x, mask = kind(8, 2, 4), torch.randn(1, 4, 8), torch.tensor([[True, True, False, True]])
    mask = mask[:, None] & mask[:, :, None] if pairs else mask
    x[0, 2] = 0
    expected = results(layer, x, "auto", mask=mask)
    x[0, 2] = filler
    assert_agrees(results(layer, x, "auto", mask=mask), expected, 0)


@relative
@fast_backends
def test_a_batch_past_launch_limits_equals_its_halves(kind, backend):
    layer, x = kind(4, 2, 2, backend=backend), torch.randn(32_769, 2, 4)
    torch.testing.assert_close(layer(x), torch.cat([layer(half) for half in x.chunk(2)]))


@relative
@fast_backends
@pytest.mark.parametrize(("head_dim", "rank"), [(1, 1), (7, 3), (24, 1)])
def test_odd_widths(kind, backend, head_dim, rank):
    layer = kind(11, 3, (2, 3), head_dim=head_dim, **({"rank": rank} if kind is AlphaTranslution else {}))
    assert_matches_reference(layer, torch.randn(3, 6, 11), backend)


@relative
@pytest.mark.parametrize("backend", ["native", "torch", "reference"])
@pytest.mark.parametrize("letters", ["qkv", "kv", "q"])
def test_autocast_with_backward_outside(kind, backend, letters):
    layer, x = kind(16, 2, (2, 3), relative=letters, backend=backend), torch.randn(3, 6, 16, requires_grad=True)
    inputs = dict(layer.named_parameters(), x=x)
    expected = torch.autograd.grad(layer(x).square().sum(), list(inputs.values()))
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    actual = torch.autograd.grad(y.float().square().sum(), list(inputs.values()))
    assert y.dtype == torch.bfloat16
    assert {grad.dtype for grad in actual} == {torch.float32}
    assert_agrees(dict(zip(inputs, actual, strict=True)), dict(zip(inputs, expected, strict=True)), 0.04)


@relative
@fast_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_layers(kind, backend, dtype):
    layer, x = kind(16, 2, 6, causal=True).to(dtype), torch.randn(3, 6, 16, dtype=dtype)
    assert_agrees(results(layer, x, backend), results(layer, x, "reference", torch.float64), 4 * torch.finfo(dtype).eps)


@relative
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_in_one_graph(kind, compiler):
    torch.compiler.reset()
    layer = kind(8, 2, 6, causal=True)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for length in (4, 6, 5):
        x, mask = torch.randn(2, length, 8, requires_grad=True), torch.rand(2, length) < 0.7
        actual, expected = compiled(x, mask=mask), layer(x, mask=mask)
        torch.testing.assert_close(actual, expected)
        inputs = [x, *layer.parameters()]
        torch.testing.assert_close(
            torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs)
        )


@pytest.mark.parametrize("options", [{"max_distance": 3}, {"sharing": "log", "radius": 2}])
def test_compile_a_long_input(options):
    torch.compiler.reset()
    layer, x = AlphaTranslution(4, 1, 8, rank=2, causal=True, rope=True, **options), torch.randn(1, 1100, 4)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@relative
def test_export_with_any_batch_and_length(kind):
    layer, sizes = (
        kind(8, 2, 6, class_token=True),
        {0: torch.export.Dim("batch"), 1: torch.export.Dim("n", min=3, max=7)},
    )
    mask = torch.ones(2, 5, dtype=torch.bool)
    exported = torch.export.export(layer, (torch.randn(2, 5, 8),), {"mask": mask}, dynamic_shapes=(sizes, sizes))
    x, mask = torch.randn(3, 7, 8), torch.rand(3, 7) < 0.7
    torch.testing.assert_close(exported.module()(x, mask=mask), layer(x, mask=mask))


@relative
@pytest.mark.parametrize("backend", ["native", "torch", "reference"])
@pytest.mark.parametrize("shape", [(0, 6, 32), (2, 1, 32), (2, 0, 32)])
def test_empty_inputs_and_a_single_token(kind, backend, shape):
    found = results(kind(32, 2, 6), torch.randn(shape), backend, mask=torch.ones(shape[:2], dtype=torch.bool))
    assert found["y"].shape == found["x"].shape == shape
    assert found["v_table"].isfinite().all()


@relative
@fast_backends
def test_gradients_repeat_bit_for_bit(kind, backend):
    layer, x = kind(48, 2, (4, 4), class_token=True), torch.randn(9, 17, 48)
    torch.use_deterministic_algorithms(True)  # this also fills new tensors with NaN
    try:
        assert_agrees(results(layer, x, backend), results(layer, x, backend), 0)
    finally:
        torch.use_deterministic_algorithms(False)


@relative
def test_second_derivatives_pass_or_raise(kind):
    x = torch.randn(1, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(kind(4, 2, 3, backend="reference").double(), x)
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.gradgradcheck(kind(4, 2, 3).double(), x)


@relative
def test_forward_mode_derivatives_raise(kind):
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(kind(4, 2, 3), (torch.randn(1, 3, 4),), (torch.randn(1, 3, 4),))


@every_kind
def test_meta_build_copy_and_pickle(kind):
    layer, x = kind(8, 2, (2, 3)), torch.randn(2, 6, 8)
    with torch.device("meta"):
        emptied, assigned = kind(8, 2, (2, 3)), kind(8, 2, (2, 3))
        assert emptied(x.to("meta")).shape == x.shape
    emptied.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assigned.load_state_dict(layer.state_dict(), assign=True)
    for twin in (emptied, assigned, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x))


@relative
@fast_backends
def test_training_after_inference_mode(kind, backend):
    layer, x = kind(4, 2, (3, 1, 2), backend=backend), torch.randn(7, 6, 4)
    with torch.inference_mode():
        expected = layer(x)
    torch.testing.assert_close(results(layer, x)["y"], expected.clone())


@every_kind
@pytest.mark.parametrize("grid", [6, (2, 3)])
def test_no_causal_leak(kind, grid):
    layer, x = kind(8, 2, grid, causal=True), torch.randn(2, 6, 8)
    for t in range(1, 6):
        changed = torch.cat([x[:, :t], torch.randn(2, 6 - t, 8)], 1)
        assert torch.equal(layer(changed)[:, :t], layer(x)[:, :t])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Translution, {"relative": "kv", "sharing": "clip", "radius": 2}),
        (AlphaTranslution, {"rope": True, "max_distance": 3}),
        (Attention, {"position": "rope", "max_distance": 2}),
        (Attention, {}),
        (Attention, {"position": "rope", "taps": 4}),
        (DepthwiseTranslution, {"max_distance": 3}),
    ],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_cache_equals_one_pass(kind, options, gradients):
    layer, x, mask, cache = (
        kind(8, 2, 5, causal=True, **options),
        torch.randn(2, 12, 8),
        torch.rand(2, 12) < 0.8,
        Cache(),
    )
    with torch.set_grad_enabled(gradients):
        parts = [
            layer(part, mask=mask[:, : cache.seen + part.shape[1]], cache=cache)
            for part in x.split([3, 2, 1, 2, 1, 1, 2], 1)
        ]
    torch.testing.assert_close(torch.cat(parts, 1), layer(x, mask=mask))
    assert cache.seen - cache.start == options.get("max_distance", 12)


@every_kind
def test_dropout_acts_in_training_alone(kind):
    layer, x = kind(8, 2, 6, dropout=0.5), torch.randn(1, 6, 8)
    mean, expected = layer(x.expand(4000, -1, -1)), layer.eval()(x)
    assert torch.equal(layer(x), expected)
    assert not torch.allclose(mean[0], expected[0], atol=0.01)
    torch.testing.assert_close(mean.mean(0), expected[0], atol=0.04, rtol=0)


def test_recomputed_blocks_replay_their_dropout():
    layer = AlphaTranslution(4, 1, 8, rank=2, sharing="clip", radius=2, dropout=0.5, dtype=torch.float64)
    x, step = torch.randn(2, 1, 1100, 4, dtype=torch.float64)

    def loss(x):
        torch.manual_seed(1)
        return layer(x).square().sum()

    (grad,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    assert (loss(x + 1e-6 * step) - loss(x - 1e-6 * step)).item() / 2e-6 == pytest.approx(
        (grad * step).sum().item(), 1e-5
    )


def kept_for_backward(layer, tokens):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda _: None):
        layer(torch.randn(1, tokens, 4))
    return sum(kept)


@pytest.mark.parametrize("options", [{}, {"causal": True, "dropout": 0.1}])
def test_blocks_keep_no_tokens_by_tokens_tensor(options):
    assert kept_for_backward(Translution(4, 1, 8, sharing="clip", radius=2, **options), 3000) < 100 * 3000


@relative
def test_the_far_fields_memory_grows_with_the_tokens(kind):
    layer = kind(4, 1, 8, causal=True, sharing="clip", radius=2)
    assert kept_for_backward(layer, 4000) < 10.1 * kept_for_backward(layer, 400)
