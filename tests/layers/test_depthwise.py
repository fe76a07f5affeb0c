"""The depthwise layer and Primer's attention: against their formulas, and under PyTorch's tools."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from cases import assert_agrees, results
from translution import DepthwiseTranslution, create_mixer, create_model, resize
from translution.layers.attention import Attention
from translution.layers.core.cache import Cache


def formula(layer, x, grid, box, mask):
    """The layer as the manual gives it, token by token. `box` holds each axis' offsets."""
    causal, first, tokens = layer.geometry.causal, int(layer.geometry.class_token), x.shape[1]
    places = [None] * first + [*itertools.product(*map(range, grid))]
    offsets = [offset for offset in itertools.product(*box) if not causal or offset >= (0,) * len(grid)]
    allowed = torch.ones(len(x), tokens, tokens, dtype=torch.bool)
    if mask is not None:
        allowed = allowed & (mask[:, None] if mask.ndim == 2 else mask)
        x = x * (mask if mask.ndim == 2 else mask.any(1) | mask.any(2))[..., None]

    def window_sum(features, weight):
        assert len(weight) == len(offsets)
        total = torch.zeros_like(features)
        for i, j in itertools.product(range(first, tokens), repeat=2):
            if (offset := tuple(a - b for a, b in zip(places[i], places[j], strict=True))) in offsets:
                total[:, i] += features[:, j] * weight[offsets.index(offset)] * allowed[:, i, j, None]
        return total

    def turned(features):
        half, out = layer.head_dim // 2, features.clone()
        counts = [half // len(grid) + (axis < half % len(grid)) for axis in range(len(grid))]
        frequencies = [(axis, 10_000 ** (-n / count)) for axis, count in enumerate(counts) for n in range(count)]
        for i, (c, (axis, frequency)) in itertools.product(range(first, tokens), enumerate(frequencies)):
            cos, sin = math.cos(places[i][axis] * frequency), math.sin(places[i][axis] * frequency)
            a, b = features[:, i, :, c], features[:, i, :, c + half]
            out[:, i, :, c], out[:, i, :, c + half] = a * cos - b * sin, b * cos + a * sin
        return out

    features = x @ layer.proj.weight.T
    features = features if layer.conv_weight is None else features + window_sum(features, layer.conv_weight)
    q, k, v, gate = features.tensor_split([n * layer.inner for n in (1, 2, 3)], 2)
    q, k, by_head = (part.unflatten(2, (layer.heads, -1)) for part in (q, k, v))
    q, k = (turned(q), turned(k)) if layer.rope else (q, k)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / layer.head_dim**0.5
    weights = scores.masked_fill(~(allowed.tril() if causal else allowed)[:, None], -torch.inf).softmax(-1).nan_to_num()
    mixed = torch.einsum("bhij,bjhd->bihd", weights, by_head).flatten(2)
    return layer.out(mixed) + (gate * window_sum(x, layer.near_weight) if gate.shape[2] else 0), weights


@settings(max_examples=60)
@given(data=st.data(), primer=st.booleans(), order=st.sampled_from([{}, {"causal": True}, {"class_token": True}]))
@torch.no_grad()
def test_the_formula(data, primer, order):
    rank = data.draw(st.integers(1, 3))
    per_axis = [st.lists(st.integers(1, most), min_size=rank, max_size=rank) for most in ((9, 4, 3)[rank - 1], 4)]
    built, grid, sizes = data.draw(per_axis[0]), data.draw(per_axis[0]), data.draw(per_axis[1])
    if primer:
        layer = Attention(5, 2, built, head_dim=6, position="rope", taps=sizes, **order).double()
        box = [range(-(taps // 2), taps - taps // 2) for taps in sizes]
        box[0] = range(sizes[0]) if layer.geometry.causal else box[0]
    else:
        options = {"head_dim": data.draw(st.sampled_from([1, 2, 7, 8])), "rope": data.draw(st.booleans())}
        options["conv"] = data.draw(st.sampled_from([True, True, False]))
        layer = DepthwiseTranslution(5, 2, built, radius=[size - 1 for size in sizes], **options, **order).double()
        box = [range(1 - size, size) for size in sizes]
    tokens = layer.geometry.tokens(grid)
    x, shape = torch.randn(2, tokens, 5).double(), data.draw(st.sampled_from([None, (2, tokens), (2, tokens, tokens)]))
    mask = None if shape is None else torch.rand(shape) < 0.7
    expected, weights = formula(layer, x, grid, box, mask)
    for layer.backend in ("native", "torch", "reference"):
        assert_close(layer(x, mask=mask, grid=grid), expected, rtol=1e-10, atol=1e-10)
        assert_close(layer.attention_weights(x, mask=mask, grid=grid), weights, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("grid", "options", "rows"), [(8, {"causal": True}, 4), (8, {}, 7), ((5, 6), {}, 9), ((2, 2, 2), {}, 27)]
)
def test_the_state_dict(grid, options, rows):
    state = DepthwiseTranslution(10, 2, grid, head_dim=3, **options).state_dict()
    assert {key: tuple(value.shape) for key, value in state.items()} == {
        "proj.weight": (28, 10),
        "conv_weight": (rows, 28),
        "near_weight": (rows, 10),
        "out.weight": (10, 6),
        "out.bias": (10,),
    }


def test_attention_without_taps_keeps_its_keys():
    assert [*Attention(8, 2, 4, position="rope").state_dict()] == ["proj.weight", "out.weight", "out.bias"]


@pytest.mark.parametrize("mixer", ["depthwise", "attention:position=rope,taps=4"])
def test_packed_documents_give_what_each_gives_alone(mixer):
    layer, x = create_mixer(mixer, 8, 2, 9, causal=True, dtype=torch.float64), torch.randn(1, 9, 8).double()
    document = torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 2])
    alone = torch.cat([layer(part) for part in x.split([4, 2, 3], 1)], 1)
    assert_close(layer(x, mask=(document[:, None] == document)[None]), alone)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("mask_rank", [None, 2, 3])
@pytest.mark.parametrize("options", ["", ",radius=0", ",radius=7", ",max_distance=3"])
def test_gradients_through_the_cache_equal_one_passs(options, mask_rank, backend):
    layer = create_mixer(f"depthwise:backend={backend}{options}", 8, 2, 5, causal=True, dtype=torch.float64)
    x, cache, parts = torch.randn(2, 12, 8).double().requires_grad_(), Cache(), []
    mask = None if mask_rank is None else torch.rand(2, *[12] * (mask_rank - 1)) < 0.8
    if mask_rank == 3:
        mask |= torch.eye(12, dtype=torch.bool)
    for part in x.split([1, 3, 2, 1, 1, 4], 1):
        seen = slice(cache.seen + part.shape[1])
        parts.append(layer(part, mask=mask if mask is None else mask[:, *[seen] * (mask_rank - 1)], cache=cache))
    found, expected = torch.cat(parts, 1), layer(x, mask=mask)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in (found, expected)))
    with pytest.raises(ValueError, match="holds a batch of 2, got 1"):
        layer(x[:1, :1], cache=cache)


@pytest.mark.parametrize("mixer", ["depthwise", "depthwise:conv=false,radius=6", "attention:position=rope,taps=1"])
@pytest.mark.parametrize("sizes", [[1] * 9, [1, 1, 3, 1, 1, 2], [5, 1, 1, 1, 1]])
@torch.no_grad()
def test_single_steps_equal_one_pass_even_from_a_reused_input(mixer, sizes):
    layer, x, cache = create_mixer(mixer, 8, 2, 5, causal=True), torch.randn(2, 9, 8), Cache()
    reused, parts = torch.empty(2, 5, 8), []
    for part in x.split(sizes, 1):
        parts.append(layer(reused[:, : part.shape[1]].copy_(part), cache=cache))
    assert_close(torch.cat(parts, 1), layer(x))
    with pytest.raises(ValueError, match="holds a batch of 2, got 1"):
        layer(x[:1, :1], cache=cache)


@pytest.mark.parametrize("class_token", [False, True])
@pytest.mark.parametrize("backend", ["native", "torch", "reference"])
@pytest.mark.parametrize("shape", [(0, 6, 8), (2, 1, 8), (2, 0, 8)])
def test_empty_inputs_and_a_single_token(shape, backend, class_token):
    shape = (shape[0], max(shape[1], class_token), 8)
    found = results(DepthwiseTranslution(8, 2, 6, class_token=class_token), torch.randn(shape), backend)
    assert found["y"].shape == found["x"].shape == shape and found["near_weight"].isfinite().all()


def test_a_long_padded_input_runs_in_blocks():
    layer, x = DepthwiseTranslution(4, 1, 8, causal=True).double(), torch.randn(1, 1200, 4).double()
    assert_close(layer(x, mask=torch.arange(1200)[None] >= 50)[:, 50:], layer(x[:, 50:]))


@pytest.mark.parametrize("order", [{"causal": True}, {"class_token": True}])
def test_a_compiled_grid_equals_an_eager_one(order):
    torch.compiler.reset()
    layer = DepthwiseTranslution(8, 2, (3, 4), radius=(1, 2), **order)
    x = torch.randn(2, layer.geometry.tokens((3, 4)), 8)
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_resizing_keeps_the_weights():
    model = create_model("vit-a", mixer="depthwise", dim=8, depth=2, heads=2, image_size=8, patch_size=2, classes=3)
    images = torch.randn(2, model.config.channels, 12, 12)
    assert torch.equal(resize(model, image_size=12)(images), model(images))


@pytest.mark.parametrize("mixer", ["depthwise", "attention:position=rope,taps=3", "attention:position=rope"])
class TestPyTorchsTools:
    """The kernels must never be the reason that something fails, or gives another answer."""

    @pytest.fixture
    def case(self, mixer):
        return create_mixer(mixer, 8, 2, 9, causal=True), torch.randn(3, 9, 8)

    def test_per_example_gradients(self, case):
        layer, x = case
        weights = dict(layer.named_parameters())

        def loss(weights, example):
            return torch.func.functional_call(layer, weights, example[None]).square().sum()

        with sdpa_kernel(SDPBackend.MATH):
            found = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
        expected = torch.autograd.grad(loss(weights, x[1]), [*weights.values()])
        assert_close([found[name][1] for name in weights], [*expected], rtol=1e-4, atol=1e-4)

    def test_second_forward_mode_and_batched_derivatives(self, case):
        layer, x = case[0].double(), case[1][:1, :4].double().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused attention has none of these
            assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
            assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)

    def test_a_backward_pass_that_builds_a_graph(self, case):
        layer, x = case[0], case[1].requires_grad_()
        grads = (torch.autograd.grad(layer(x).square().sum(), x, create_graph=graph) for graph in (True, False))
        assert_close(*grads, rtol=1e-4, atol=1e-4)

    def test_the_flop_counter_sees_what_it_sees_without_kernels(self, case):
        layer, counts = case[0], []
        for layer.backend in ("auto", "torch"):
            with FlopCounterMode(display=False) as counter:
                layer(case[1])
            counts.append(counter.get_total_flops())
        assert counts[0] == counts[1] > 0

    def test_export_holds_stock_calls_only_and_takes_any_size(self, case):
        layer, x = case
        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", min=3, max=512)}
        exported = torch.export.export(layer, (x,), dynamic_shapes=(sizes,))
        assert "translution" not in exported.graph_module.code
        other = torch.randn(2, 20, 8)
        assert_close(exported.module()(other), layer(other))

    @pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
    def test_new_lengths_compile_in_one_graph(self, case, compiler):
        torch.compiler.reset()
        compiled = torch.compile(case[0], fullgraph=True, backend=compiler)
        for length in (4, 6, 11):
            with torch.compiler.set_stance("fail_on_recompile" if length == 11 else "default"):
                x = torch.randn(2, length, 8, requires_grad=True)
                found, expected = compiled(x), case[0](x)
            assert_close(found, expected)
            assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_half_precision(self, case, dtype):
        layer, x = case[0].to(dtype), case[1].to(dtype)
        assert_agrees(results(layer, x), results(layer, x, "reference", torch.float64), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("mixer", "grid", "error", "message"),
    [
        ("depthwise:radius=-1", 8, ValueError, "radius must be at least 0"),
        ("depthwise:radius=1x1", 8, ValueError, "radius must be one value, or one for each"),
        ("depthwise:kv_heads=3", 8, ValueError, "kv_heads must divide heads=2"),
        ("depthwise:radius=40", (2, 2), ValueError, "radius=40 gives a window of 6,561 offsets"),
        ("depthwise:radius=3,max_distance=2", 8, ValueError, "radius=3 reaches further than max_distance=2"),
        ("depthwise", (2, 2, 2, 2), ValueError, "at most 3 axes"),
        ("depthwise:taps=3", 8, ValueError, "no option 'taps'"),
        ("depthwise:backend=fast", 8, ValueError, "backend must be one of"),
        ("attention:taps=0", 8, ValueError, "taps must be at least 1"),
    ],
)
def test_a_wrong_option_is_named(mixer, grid, error, message):
    with pytest.raises(error, match=message):
        create_mixer(mixer, 8, 2, grid)


def test_the_native_back_end_runs_or_raises():
    with pytest.raises(RuntimeError, match="backend='native' cannot run: it needs CPU tensors"):
        DepthwiseTranslution(8, 2, 4, backend="native", device="meta")(torch.empty(1, 4, 8, device="meta"))
