"""The window kernels against the float64 reference: on a GPU, or with TRITON_INTERPRET=1 on the CPU."""

import os
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from cases import assert_agrees, results
from translution import DepthwiseTranslution, create_mixer
from translution.layers.core.cache import Cache
from translution.ops import kernel as binding
from translution.ops.kernel import KernelError
from translution.ops.window import operator as window
from translution.ops.window import triton as kernels

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [pytest.mark.usefixtures("hostile_memory"), *[pytest.mark.gpu] * (not INTERPRETED)]
on_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")


@pytest.fixture
def launched(device, monkeypatch):
    """The kernels that have run since the check at first use."""
    assert window._checked_triton(torch.empty(0, device=device).device) is kernels
    names, launch = [], kernels.launch
    monkeypatch.setattr(kernels, "launch", lambda f, *args, **options: names.append(f) or launch(f, *args, **options))
    return names


def assert_layer_agrees(layer, x, device, **call):
    expected = results(layer, x, "reference", torch.float64, **call)
    call = {name: value.to(device) if name in ("mask", "documents") else value for name, value in call.items()}
    actual = results(layer.to(device), x.to(device), "triton", **call)
    assert_agrees({name: value.cpu() for name, value in actual.items()}, expected, 2e-5)


@pytest.mark.parametrize(
    ("mixer", "grid", "options", "launches"),
    [
        ("depthwise", 70, {"causal": True, "head_dim": 16}, 5),
        ("depthwise", (3, 4), {"class_token": True, "head_dim": 7}, 5),
        ("depthwise:kv_heads=1", (3, 4), {"causal": True, "head_dim": 70}, 5),
        ("depthwise:rope=false", (2, 3, 2), {}, 5),
        ("depthwise:conv=false", 5, {"head_dim": 1}, 5),
        ("attention:position=rope", (2, 3), {"class_token": True}, 2),
        ("attention:taps=2", (3, 3), {}, 2),
        ("depthwise:radius=32", 5, {}, 0),
    ],
)
def test_options(device, launched, mixer, grid, options, launches):
    layer = create_mixer(mixer, 12, 2, grid, **options)
    tokens = layer.geometry.tokens(layer.geometry.grid)
    assert_layer_agrees(layer, torch.randn(3, tokens, 12), device, mask=torch.rand(3, tokens) < 0.8)
    assert len(launched) == launches


@settings(max_examples=12 if INTERPRETED else 3)  # on a GPU each example is a new set of builds
@given(data=st.data(), order=st.sampled_from([{}, {"causal": True}, {"class_token": True}]))
def test_random_layers(device, data, order):
    rank = data.draw(st.integers(1, 3))
    grid = data.draw(st.lists(st.integers(1, (40, 6, 3)[rank - 1]), min_size=rank, max_size=rank))
    radius = data.draw(st.lists(st.integers(0, (5, 2, 1)[rank - 1]), min_size=rank, max_size=rank))
    heads, head_dim = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 2, 7, 24, 32, 65]))
    layer = DepthwiseTranslution(6, heads, grid, radius=radius, head_dim=head_dim, **order)
    x = torch.randn(data.draw(st.integers(1, 3)), layer.geometry.tokens(grid), 6)
    queries = data.draw(st.sampled_from([None, (0, 1), (x.shape[1] // 2, x.shape[1])]))
    assert_layer_agrees(layer, x, device, queries=queries)


@pytest.mark.parametrize(("causal", "queries"), [(True, None), (False, (5, 20))])
def test_documents(device, launched, causal, queries):
    layer, documents = DepthwiseTranslution(6, 1, 23, causal=causal), (torch.rand(3, 23) < 0.25).cumsum(1)
    assert_layer_agrees(layer, torch.randn(3, 23, 6), device, documents=documents, queries=queries)
    assert len(launched) == 5


def test_cached_decoding(device, launched):
    layer, x = DepthwiseTranslution(12, 2, 9, causal=True, backend="triton"), torch.randn(3, 9, 12)
    expected, cache = results(layer, x, "reference", torch.float64)["y"], Cache()
    layer, x = layer.to(device), x.to(device)
    with torch.inference_mode():
        parts = [layer(x[:, a:b], cache=cache) for a, b in [(0, 2), (2, 3), (3, 6), (6, 7), (7, 9)]]
    assert_agrees({"y": torch.cat(parts, 1).cpu()}, {"y": expected}, 2e-5)
    assert len(launched) == 10


@pytest.mark.parametrize("dtype", [torch.float16] if INTERPRETED else [torch.float16, torch.bfloat16])
def test_autocast(device, launched, dtype):
    layer, x = DepthwiseTranslution(32, 2, (3, 3), backend="triton").to(device), torch.randn(2, 9, 32).to(device)
    expected = results(layer, x, "reference", torch.float64)
    with torch.autocast(device.type, dtype):
        actual = results(layer, x)
    assert (actual["y"].dtype, actual["conv_weight"].dtype, len(launched)) == (dtype, torch.float32, 5)
    assert_agrees(actual, expected, 5e-3 if dtype == torch.float16 else 4e-2)


def test_second_derivatives(device):
    layer, x = DepthwiseTranslution(8, 2, 5).to(device), torch.randn(2, 5, 8).to(device).requires_grad_()

    def penalty(backend):
        layer.backend = backend
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return dict(enumerate(torch.autograd.grad(grad.square().sum(), [x, *layer.parameters()])))

    assert_agrees(penalty("triton"), penalty("reference"), 2e-3)  # cuDNN may multiply as TF32


class TestTheCheckAtFirstUse:
    @pytest.fixture(autouse=True)
    def unchecked(self):
        window._checked_triton.cache_clear()
        binding.warn_once.cache_clear()
        yield
        window._checked_triton.cache_clear()

    def test_it_may_fall_inside_a_checkpoint(self, device):
        layer, x = DepthwiseTranslution(8, 2, 5, backend="triton").to(device), torch.randn(2, 5, 8).to(device)
        checkpoint(layer, x, use_reentrant=False).sum().backward()
        assert_agrees({0: layer.out.bias.grad}, {0: torch.full((8,), 10.0, device=device)}, 1e-6)
        assert window._checked_triton(x.device) is kernels

    @pytest.mark.parametrize("fault", ["no compiler", "result differed"])
    def test_a_fault_leaves_stock_pytorch(self, device, monkeypatch, fault):
        def forward(*arguments, true=kernels.forward):
            if fault == "no compiler":
                raise KernelError(fault)
            return [1.1 * part for part in true(*arguments)]

        monkeypatch.setattr(kernels, "forward", forward)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert_layer_agrees(DepthwiseTranslution(8, 2, 5), torch.randn(2, 5, 8), device)
        assert sum(fault in str(warning.message) for warning in seen) == (not INTERPRETED)


@pytest.mark.parametrize("broken", ["window_sums", "window_gradients"])
def test_a_build_that_fails_later_is_tried_once(device, launched, monkeypatch, broken):
    def launch(kernel, *arguments, true=kernels.launch, **options):
        true(kernel, *arguments, **options)
        if kernel.__name__ == broken:
            raise KernelError(f"{broken} does not build")

    monkeypatch.setattr(kernels, "launch", launch)
    monkeypatch.setattr(kernels, "_failures", {})
    monkeypatch.setattr(binding, "_first_failure", [])
    layer = DepthwiseTranslution(8, 2, 5)
    with pytest.warns(RuntimeWarning, match="does not build"):
        for _ in range(2):
            assert_layer_agrees(layer.cpu(), torch.randn(2, 5, 8), device)
    assert [kernel.__name__ for kernel in launched].count(broken) == 2  # the convolution's, and the gate's


@on_gpu
def test_an_input_past_32_bits(device):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB")
    layer = DepthwiseTranslution(128, 2, 1024, causal=True)
    near = window.Window(layer.stencil, (1024,), (0, 1024), layer.widths, 64)
    x, weight = torch.randn(4200, 1024, 512, device=device, dtype=torch.float16), layer.conv_weight.detach().to(device)

    def last(x):
        parts = kernels.forward(x, weight, None, None, near)
        return dict(enumerate(y[-2:].clone() for y in (*parts, kernels.backward(parts, x, weight, None, near)[0])))

    assert_agrees(last(x), last(x[-2:]), 0)
