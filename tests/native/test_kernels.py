"""One pass through every kernel, which each build must survive, and the two kinds of threads that run them."""

import copy
import ctypes
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.nn.functional as F

from cases import assert_agrees, assert_autocast_matches_reference, assert_matches_reference, results
from models.test_block_step import model_of, steps_in_the_kernel
from ops.test_fused import assert_follows, assert_near
from ops.test_maps import check_convolution, check_norm_and_pool, check_weighted_loss
from translution import AlphaTranslution, PointTranslution, Translution, create_mixer
from translution.layers.core.cache import Cache
from translution.ops import library
from translution.ops.fused.linear import mlp, product_dtype
from translution.ops.fused.loss import linear_cross_entropy
from translution.ops.fused.norm import layer_norm
from translution.ops.fused.products import own_multiply


def check_every_kernel():
    """The sizes fill several threads, and leave remainders in the vectors."""
    for layer, shape, call in [
        (Translution(70, 2, (2, 3), class_token=True), (19, 7, 70), {}),
        (Translution(50, 2, 40, causal=True), (2, 40, 50), {"queries": (38, 40)}),
        (AlphaTranslution(24, 3, 37, causal=True), (5, 37, 24), {}),
        (create_mixer("depthwise", 54, 3, (5, 6), class_token=True), (16, 31, 54), {}),
        (create_mixer("depthwise", 48, 2, 150, causal=True), (3, 150, 48), {}),
    ]:
        assert_matches_reference(layer, torch.randn(shape), "native", **call)
    for mixer in ("depthwise:max_distance=20", "alpha"):
        layer, documents = create_mixer(mixer, 54, 3, 70, causal=True), torch.arange(70).expand(3, -1) // 45
        assert_autocast_matches_reference(layer, torch.randn(3, 70, 54), documents=documents)
    for mixer in ("alpha", "alpha:sharing=clip,radius=2", "alpha:rope=true", "depthwise"):
        layer, x, cache = create_mixer(mixer, 40, 2, 12, causal=True), torch.randn(3, 12, 40), Cache()
        with torch.no_grad():
            found = torch.cat([layer(token, cache=cache) for token in x.split(1, 1)], 1)
        assert_agrees({"y": found}, {"y": results(layer, x, "reference", torch.float64)["y"]}, 2e-5)
    assert all(steps_in_the_kernel(model_of(dim=134, heads=3), torch.randint(23, (3, 9))))
    for dim in (6, 32):
        layer, x, places = PointTranslution(dim, 2, cutoff=1.5), torch.randn(12, dim), torch.randn(12, 3)
        expected = results(layer, x, "reference", torch.float64, positions=places.double())
        assert_agrees(results(layer, x, "native", torch.float64, positions=places.double()), expected, 1e-11)
        assert_agrees(results(layer, x, "native", positions=places), expected, 2e-5)
    check_the_fused_kernels()
    check_convolution(21, 14, 17, 37, 53)
    for dtype in (torch.float32, torch.bfloat16):
        check_norm_and_pool(3, 9, 11, 37, dtype)
        check_weighted_loss(1501, 11, dtype)


def check_the_fused_kernels():
    for left, right in (
        (torch.randn(3, 23, 50), torch.randn(3, 85, 50).mT),
        (torch.randn(400, 37).T, torch.randn(400, 117)),
    ):
        expected = left.double() @ right.double()
        assert_near(own_multiply(left, right, None, 1, 1, False, torch.empty(expected.shape)), expected, 2e-6)
    square = torch.randn(4, 70, 30)
    found = own_multiply(square, square.mT, None, 1, 1, True, torch.empty(4, 70, 70))
    assert_near(found, square.double() @ square.double().mT, 2e-6)

    def fused(x, scale, up, down):
        normed = layer_norm(x, scale, None, 1e-5, product_dtype(x))
        return linear_cross_entropy(mlp(normed, up, None, down, None, "gelu"), up, targets)

    def definition(x, scale, up, down):
        return F.cross_entropy(F.gelu(F.layer_norm(x, [37], scale) @ up.T) @ down.T @ up.T, targets, reduction="sum")

    targets, inputs = torch.randint(53, (450,)), (torch.randn(450, 37), torch.randn(37), *torch.randn(2, 53, 37) / 8)
    for dtype in (torch.float32, torch.bfloat16):
        assert_follows(fused, definition, (*inputs[:3], inputs[3].T), dtype)


@pytest.fixture
def own_threads(instruction_set):
    """As under a PyTorch that has no OpenMP."""
    library.kernels().lend_threads(None, None, None)
    yield
    library.libraries.cache_clear()
    library.libraries()


def test_every_kernel(instruction_set, threads):
    threads(3)
    check_every_kernel()


def test_own_threads_give_the_same_bits(instruction_set, threads, request):
    layer, x = Translution(70, 2, (2, 3), class_token=True), torch.randn(19, 7, 70)
    expected = {count: threads(count) or results(layer, x, "native") for count in (2, 5, 3)}
    request.getfixturevalue("own_threads")
    for count in expected:
        threads(count)
        assert_agrees(results(layer, x, "native"), expected[count], 0)


def test_callers_on_several_threads_do_not_mix(own_threads, threads):
    threads(3)
    layer, inputs = Translution(70, 2, 6), torch.randn(12, 19, 6, 70)
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=(3,)) as callers:
        found = list(callers.map(lambda x: copy.deepcopy(layer)(x), inputs))
    torch.testing.assert_close(found, [layer(x) for x in inputs])


def run_on_three_threads():
    library.kernels().multiply_adds(ctypes.c_int64(1), ctypes.c_int64(3))


def started_by_a_call():
    """The threads that a new caller's first kernel starts, once PyTorch has started its own."""
    started = []

    def call():
        torch.set_num_threads(3)
        torch.ones(1 << 20).sum()
        before = {thread.id for thread in psutil.Process().threads()}
        run_on_three_threads()
        started.extend({thread.id for thread in psutil.Process().threads()} - before)

    caller = threading.Thread(target=call)
    caller.start(), caller.join()
    return len(started)


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this PyTorch has no threads to lend")
def test_the_kernels_run_on_the_threads_of_pytorch(instruction_set, threads, request):
    assert started_by_a_call() == 0
    request.getfixturevalue("own_threads")
    assert started_by_a_call() == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_own_threads_start_anew_after_a_fork(own_threads):
    run_on_three_threads()
    child = multiprocessing.get_context("fork").Process(target=run_on_three_threads, daemon=True)
    child.start(), child.join(60)
    assert child.exitcode == 0
