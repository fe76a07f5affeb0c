"""The kernels against the float64 reference: on a GPU, or with TRITON_INTERPRET=1 on the CPU."""

import json
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from cases import assert_agrees, every_job, layers, results, scores_by, values_by
from gpu_figures import run as gpu
from gpu_figures import sweep, targets
from translution import AlphaTranslution, Translution
from translution.bench import measure
from translution.bench.cases import Case
from translution.geometry import Geometry, PairPlan, plan_pairs
from translution.layers.core.cache import Cache
from translution.ops import dispatch
from translution.ops.pairs import portable
from translution.ops.pairs import triton as kernels
from translution.ops.pairs.triton import schedule, tiles, tuning
from translution.ops.relative.pairwise import pair_scores

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [pytest.mark.usefixtures("hostile_memory"), *[pytest.mark.gpu] * (not INTERPRETED)]
on_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
slow = pytest.mark.slow if INTERPRETED else lambda test: test
slow_marks = [pytest.mark.slow] * INTERPRETED

TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
HALVES = [torch.float16] if INTERPRETED else [torch.float16, torch.bfloat16]


@pytest.fixture
def no_first_use_check(monkeypatch):
    monkeypatch.setattr(dispatch, "_first_use", lambda device, dtype: None)


def assert_layer_agrees(layer, x, device, mask=None, **call):
    expected = results(layer, x, "reference", torch.float64, mask=mask, **call)
    actual = results(layer.to(device), x.to(device), "triton", mask=None if mask is None else mask.to(device), **call)
    assert_agrees({name: value.cpu() for name, value in actual.items()}, expected, TOLERANCE[torch.float32])


def problem(grid, batch, heads, width_in, width_out, dtype, device, **options):
    """Runs all four functions of a backend on one random input, with float32 tables, in `dtype` or in float64."""
    geometry = Geometry.create(grid, **options)
    plan, tokens = plan_pairs(geometry, geometry.all_pairs(geometry.grid)), geometry.tokens(geometry.grid)
    shapes = (2, batch, tokens, width_in), (batch, tokens, width_out), (batch, heads, tokens, tokens)
    inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
    tables = (torch.randn(2, geometry.rows, width_in, width_out) * width_in**-0.5).to(device)

    def run(backend=kernels, dtype=dtype):
        (xq, xk), grad, weights = (x.to(dtype) for x in inputs)
        tq, tk = tables.to(torch.promote_types(dtype, torch.float32))
        return dict(enumerate(every_job(backend, plan, heads, weights, xq, xk, grad, tq, tk)))

    return run


def assert_problem_agrees(run, dtype):
    actual = run()
    assert [x.dtype for x in actual.values()] == [dtype] * 3 + [torch.float32] * 2 + [dtype] * 3 + [torch.float32]
    assert all(x.is_contiguous() and x._base is None for x in actual.values())
    assert_agrees(actual, run(portable, torch.float64), TOLERANCE[dtype])


OPTIONS = [
    (Translution, "qkv", (2, 2), {"class_token": True}),
    (AlphaTranslution, "qkv", 5, {"causal": True, "max_distance": 2}),
    (Translution, "q", (2, 1, 2), {"sharing": "wrap"}),
    (Translution, "k", 6, {"sharing": "clip", "radius": 1}),
    (AlphaTranslution, "v", 7, {"sharing": "log", "radius": 1, "causal": True}),
    (Translution, "qk", 2, {"sharing": "absolute"}),
    pytest.param(AlphaTranslution, "qv", (2, 3), {"causal": True}, marks=slow_marks),
    pytest.param(AlphaTranslution, "kv", (2, 2, 2), {"class_token": True, "max_distance": (0, 1, 1)}, marks=slow_marks),
]


@pytest.mark.parametrize(("kind", "relative", "grid", "options"), OPTIONS)
def test_options(device, no_first_use_check, kind, relative, grid, options):
    layer = kind(13, 3, grid, head_dim=7, relative=relative, **options)
    tokens = layer.geometry.tokens(layer.geometry.grid)
    mask = torch.rand((3, tokens) if kind is Translution else (3, tokens, tokens)) < 0.8
    assert_layer_agrees(layer, torch.randn(3, tokens, 13), device, mask)


@slow
@settings(max_examples=25 if INTERPRETED else 4)  # on a GPU each example is a new set of builds
@given(case=layers(batches=(1, 2, 3, 8)).filter(lambda case: case[0].relative and 1 < case[1].shape[1] <= 12))
def test_random_layers(device, no_first_use_check, case):
    layer, x, call = case
    assert_layer_agrees(layer, x, device, **call)


@pytest.mark.parametrize("kind", [Translution, pytest.param(AlphaTranslution, marks=slow_marks)])
def test_cached_decoding(device, no_first_use_check, kind):
    layer = kind(13, 3, 4, head_dim=7, causal=True, sharing="clip", radius=2, max_distance=3, backend="triton")
    x, mask = torch.randn(3, 8, 13), torch.arange(8) >= torch.tensor([[0], [2], [0]])
    expected, cache = results(layer, x, "reference", torch.float64, mask=mask)["y"], Cache()
    layer, x, mask = layer.to(device), x.to(device), mask.to(device)
    with torch.inference_mode():
        parts = [layer(x[:, a:b], mask=mask[:, :b], cache=cache) for a, b in [(0, 3), (3, 5), (5, 6), (6, 8)]]
    assert_agrees({"y": torch.cat(parts, 1).cpu()}, {"y": expected}, TOLERANCE[torch.float32])


def test_one_query_and_a_smaller_grid_leave_other_rows_zero(device, no_first_use_check):
    layer = Translution(13, 3, (3, 3), head_dim=7, class_token=True)
    assert_layer_agrees(layer, torch.randn(3, 5, 13), device, grid=(2, 2), queries=(0, 1))
    assert_layer_agrees(layer.cpu(), torch.randn(3, 3, 13), device, grid=(2, 1))


def test_a_plan_without_runs(device, no_first_use_check):
    layer = Translution(4, 1, 8, sharing="clip", radius=1, max_distance=0, backend="triton").to(device)
    x, region = torch.ones(1, 2, 4, device=device, requires_grad=True), [8, 0, 2, 4, 6]
    scores = pair_scores(x, x, layer.q_table, layer.k_table, 1, layer.geometry.text, region, "triton")
    found = scores, *torch.autograd.grad(scores.sum(), [x, layer.q_table])
    assert [y.shape for y in found] == [(1, 1, 2, 2), x.shape, layer.q_table.shape] and not any(y.any() for y in found)


def every_tile(kind):
    return list(dict.fromkeys(tile for listed in tiles.TILES[kind].values() for tile in listed))


@slow
@pytest.mark.parametrize("dtype", HALVES[-1:])
@pytest.mark.parametrize(
    ("width", "tile"), [(24, t) for t in every_tile("narrow")] + [(192, t) for t in every_tile("wide")]
)
def test_every_tile(device, dtype, width, tile):
    grid, batch = (2, 64) if INTERPRETED else ((7, 7), 64)
    with tuning.trying(tile):
        assert_problem_agrees(problem(grid, batch, 3, width, width, dtype, device, causal=INTERPRETED), dtype)


@pytest.mark.parametrize(
    ("batch", "heads", "width_in", "width_out", "dtype"),
    [
        (2, 3, 24, 24, torch.float16),
        (1, 1, 70, 70, torch.float16),  # a head in two parts
        pytest.param(1, 1, 1, 1, torch.float32, marks=slow_marks),
        pytest.param(131, 5, 9, 15, torch.float16, marks=slow_marks),  # several blocks of samples
        pytest.param(2, 4, 200, 256, torch.float16, marks=slow_marks),  # too wide to hold, and more than one share
        pytest.param(3, 2, 70, 96, torch.float32, marks=slow_marks),
    ],
)
def test_widths_and_batches(device, batch, heads, width_in, width_out, dtype):
    assert_problem_agrees(problem(2, batch, heads, width_in, width_out, dtype, device, causal=True), dtype)


def test_rows_with_many_pairs_are_summed_in_segments(device):
    with tuning.trying(tiles.Tile(32, 4, 3)):
        run = problem(5, 16, 1, 16, 16, torch.float32, device, sharing="clip", radius=1, causal=True)
        assert_problem_agrees(run, torch.float32)
    geometry = Geometry.create(5, sharing="clip", radius=1, causal=True)
    assert schedule.by_row(plan_pairs(geometry, geometry.all_pairs((5,))), device, 100, 8).bounds is not None


def test_nan_stays_in_its_sample(device, no_first_use_check):
    layer, x = Translution(13, 3, 2, head_dim=7, backend="triton").to(device), torch.randn(3, 2, 13).to(device)
    expected = results(layer, x, "reference")
    x[1] = torch.nan
    actual = results(layer, x)
    for name in ("y", "x"):
        torch.testing.assert_close(actual[name][::2], expected[name][::2])


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_keeps_float32_tables(device, dtype):
    """It also makes the check at first use."""
    layer, x = AlphaTranslution(12, 3, 2).to(device), torch.randn(2, 2, 12).to(device)
    expected = results(layer, x, "reference", torch.float64)
    layer.backend = "triton"
    with torch.autocast(device.type, dtype):
        y = layer(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    assert (y.dtype, layer.q_table.grad.dtype) == (dtype, torch.float32)
    actual = {"y": y} | {name: weight.grad for name, weight in layer.named_parameters()}
    assert_agrees(actual, {name: expected[name] for name in actual}, TOLERANCE[dtype])


@slow
def test_tuning_leaves_the_result_intact(device, monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_LINES", 0)
    monkeypatch.setattr(tuning, "_best", {})
    assert_problem_agrees(problem(2, 2, 3, 24, 24, torch.float16, device), torch.float16)
    assert {job.kernel for job in tuning._best} == set(tiles.KERNELS)


def test_a_table_past_32_bits(device):
    rows, width = 2**19 + 8, 64
    if INTERPRETED:  # mapped lazily, so that only the pages in use take memory
        table = torch.frombuffer(mmap.mmap(-1, 2 * rows * width**2), dtype=torch.float16).view(rows, width, width)
    else:
        table = torch.zeros(rows, width, width, dtype=torch.float16, device=device)
    table[[0, -1]] = torch.randn(2, width, width).to(table) / 8
    geometry = Geometry.create(2)
    plan = PairPlan(geometry, geometry.all_pairs((2,)), np.array([[0, 0, 0, 1], [rows - 1, 1, 1, 1]]), ())
    x, weights = torch.randn(2, 2, width).to(table), torch.ones(2, 1, 2, 2).to(table)
    projected = torch.einsum("bti,tio->bto", x.float(), table[[0, -1]].float())
    actual = {"values": values_by(kernels, plan, weights, x, table)}
    actual["scores"] = scores_by(kernels, plan, x, x, None, table, 1)[:, 0].diagonal(0, 1, 2)
    assert_agrees(actual, {"values": projected, "scores": (x * projected).sum(2)}, TOLERANCE[torch.float16])


@pytest.mark.skipif(not INTERPRETED, reason="needs the interpreter")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(RuntimeError, match="interpreter multiplies bfloat16 wrongly"):
        Translution(4, 2, 3, backend="triton").bfloat16()(torch.ones(1, 3, 4).bfloat16())


@on_gpu
@pytest.mark.parametrize("dtype", dispatch.TOLERANCE)
def test_auto_picks_triton(device, dtype):
    assert dispatch.resolve("auto", device, dtype) == "triton"


@on_gpu
def test_float32_follows_the_matmul_precision(device):
    run = problem(2, 3, 2, 70, 96, torch.float32, device, causal=True)
    exact, expected = run(), run(portable, torch.float64)
    torch.set_float32_matmul_precision("high")
    try:
        rounded = run()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_agrees(rounded, expected, 5e-3)
    assert not torch.equal(rounded[0], exact[0])


def test_tf32_rounds_to_the_nearest_and_keeps_nan(device):
    """Each value is a single product, of x and 1. Cutting x's last bits off would give 1 for the first."""
    geometry, step = Geometry.create(1), 2.0**-10
    x = torch.tensor([1 + 0.75 * step, -1 - 0.75 * step, 1 + 0.25 * step, 0.0])
    x.view(torch.int32)[3] = 0x7FFFFFFF  # CUDA's NaN
    operands = torch.ones(4, 1, 1, 1), x.view(4, 1, 1), torch.ones(1, 1, 1)
    torch.set_float32_matmul_precision("high")
    try:
        found = values_by(kernels, plan_pairs(geometry, geometry.all_pairs((1,))), *(x.to(device) for x in operands))
    finally:
        torch.set_float32_matmul_precision("highest")
    expected = torch.tensor([1 + step, -1 - step, 1, torch.nan])
    torch.testing.assert_close(found.flatten().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@on_gpu
@pytest.mark.parametrize("backend", [kernels, portable], ids=["triton", "torch"])
@pytest.mark.parametrize("width", [24, 192])
def test_results_repeat_bit_for_bit(device, monkeypatch, backend, width):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    run = problem((7, 7), 64, 3, width, width, torch.bfloat16, device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_agrees(run(backend), run(backend), 0)
    finally:
        torch.use_deterministic_algorithms(False)


@on_gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_step_never_waits_for_the_device(device, backend):
    """The second length is new, so that step also builds and uploads its plan."""
    layer = Translution(13, 3, 9, head_dim=7, causal=True, backend=backend).to(device)
    x, mask = torch.randn(3, 9, 13, device=device), torch.ones(3, 9, dtype=torch.bool, device=device)
    layer(x, mask=mask).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x[:, :8], mask=mask[:, :8]).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.q_table.grad.isfinite().all()


@on_gpu
@pytest.mark.parametrize(("length", "batch"), [(2, 70_000), (1024, 1056)], ids=["many samples", "2³¹ scores"])
def test_huge_inputs_equal_their_last_samples(device, length, batch):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB")
    geometry = Geometry.create(length, max_distance=1)
    plan = plan_pairs(geometry, geometry.all_pairs((length,)))
    x, table = torch.randn(batch, length, 16, device=device).half(), torch.randn(3, 16, 16, device=device) / 8
    scores = scores_by(kernels, plan, x, x, table, table, 2)
    actual = {"scores": scores[-2:], "values": values_by(kernels, plan, scores, x, table)[-2:]}
    x, table, scores = x[-2:].double(), table.double(), scores[-2:].double()
    expected = scores_by(portable, plan, x, x, table, table, 2), values_by(portable, plan, scores, x, table)
    assert_agrees(actual, dict(zip(actual, expected, strict=True)), TOLERANCE[torch.float16])


@pytest.mark.slow
@pytest.mark.skipif(not INTERPRETED, reason="on a GPU, `make gpu` itself runs this")
def test_the_benchmark_at_tiny_sizes(device, no_first_use_check, monkeypatch, tmp_path):
    def fail():
        raise RuntimeError("a part failed")

    full, alpha = (Case(mixer, (2,), 2, causal=True, dim=8, heads=2) for mixer in ("translution", "alpha"))
    vit = targets.Vit("vit-a", 2, {"image_size": 2, "patch_size": 2, "classes": 2, "dim": 8, "depth": 2, "heads": 2})
    setup = targets.Setup(
        device,
        torch.float16,
        full,
        alpha,
        full,
        (full._replace(mixer="depthwise"),),
        vit,
        vit,
        vit,
        curve_steps=2,
        seconds=0,
    )
    trials = sweep.trials(setup)
    monkeypatch.setattr(sweep, "trials", lambda setup: trials[:1])
    monkeypatch.setattr(
        measure, "matmul_step", lambda device, dtype: (lambda: torch.ones(8, 8) @ torch.ones(8, 8), 1024)
    )
    if version("triton").startswith("3.6."):  # a new process would lack the `device` fixture's mend of the interpreter
        monkeypatch.setattr(gpu, "ProcessPoolExecutor", lambda processes, context: ThreadPoolExecutor(1))
    first = {"compile": lambda: gpu.compile_all(setup, 1), "broken": fail}
    assert not gpu.run(setup, tmp_path / "figures.json", first)
    parts = json.loads((tmp_path / "figures.json").read_text(encoding="utf-8"))["parts"]
    assert {name: part["failure"][-14:] for name, part in parts.items() if "failure" in part} == {
        "broken": "a part failed\n"
    }, parts
    assert parts["compile"]["errors"] == []
    assert all("met" in parts[name] for name in targets.TARGETS)
    assert parts["training follows the portable path"]["gap"] < targets.CURVE_GAP
    assert len([*parts.values()][-1]["seconds"]) == 7
