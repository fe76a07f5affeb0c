"""All that the Triton backend does on the host: schedules, launches, the choice of tile, and falling back."""

import subprocess
import sys
import warnings
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import assert_agrees, every_job, geometries, results
from translution import Translution
from translution.geometry import Geometry, plan_pairs
from translution.geometry.plan import PLANS, spell_out
from translution.ops import dispatch
from translution.ops import kernel as binding
from translution.ops.kernel import KernelError
from translution.ops.pairs import portable, upload
from translution.ops.pairs import triton as kernels
from translution.ops.pairs.triton import schedule, tiles, tuning

CPU = torch.device("cpu")


def assert_cover(segments, counts):
    """The segments take each owner's work exactly once, and no two write to one slot."""
    owner, start, stop, slot = segments.spans.numpy()[np.argsort(segments.spans[:, 1].numpy())].T
    assert np.array_equal(np.append(start, counts.sum()), np.append(0, stop)) and (start < stop).all()
    assert np.array_equal(np.repeat(owner, stop - start), np.repeat(np.arange(len(counts)), counts))
    assert len(set(slot)) == len(slot) and segments.gaps == (0 in counts)
    if segments.bounds is None:
        assert np.array_equal(slot, owner)
    else:
        assert np.array_equal(np.searchsorted(segments.bounds.numpy(), slot, "right") - 1, owner)


@settings(max_examples=60)
@given(
    case=geometries(), side=st.integers(0, 1), group=st.sampled_from([1, 2, 16]), wanted=st.sampled_from([0, 7, 999])
)
def test_schedules_hold_each_pair_once(case, side, group, wanted):
    geometry = Geometry.create(**case[0])
    plan = plan_pairs(geometry, geometry.all_pairs(case[1]))
    steps, segments = schedule.by_token(plan, side, group, CPU, wanted)
    step, member = np.nonzero(steps.partners.numpy() >= 0)
    own = np.repeat(np.arange(len(steps.counts)), steps.counts)[step] * group + member
    rows, partner = steps.rows.numpy()[step] + schedule.used_rows(plan).start, steps.partners.numpy()[step, member]
    found = np.stack([rows, *((partner, own) if side else (own, partner))], 1)
    assert sorted(found.tolist()) == sorted(spell_out(plan.runs).tolist())
    assert_cover(segments, steps.counts)
    assert_cover(schedule.by_row(plan, CPU, wanted, 1), upload.row_counts(plan))
    assert np.array_equal(torch.stack(upload.pair_tokens(plan, CPU), 1), spell_out(plan.runs)[:, 1:])


def test_the_lines_of_a_grid_share_their_steps():
    geometry = Geometry.create((4, 4))
    steps, _ = schedule.by_token(plan_pairs(geometry, geometry.all_pairs((4, 4))), 0, 16, CPU, 0)
    assert steps.rows.tolist() == list(range(geometry.rows))


def test_the_host_keeps_nothing_for_each_pair_of_a_long_input():
    geometry, meta = Geometry.create(4096, causal=True), torch.device("meta")
    PLANS.clear()
    plan = plan_pairs(geometry, geometry.all_pairs((4096,)))
    assert len(schedule.by_row(plan, meta, 512, 256).spans) >= 512
    assert len(upload.pair_tokens(plan, meta)[0]) == plan.pair_count == 4096 * 4097 // 2
    assert len(schedule.by_token(plan, 1, 2, meta, 512)[0].rows) > plan.pair_count / 2
    assert PLANS.currsize < 1e6


@pytest.fixture
def launches(monkeypatch):
    """Records launches instead of making them, and gives a function that runs one step on tensors with no memory."""
    launch, seen = pytest.importorskip("translution.ops.pairs.triton.launch"), []
    monkeypatch.setattr(launch, "launch", lambda *arguments, **options: seen.append(arguments))
    monkeypatch.setattr(tuning, "FEWEST_LINES", float("inf"))

    def step(grid, batch=64, dtype=torch.bfloat16, **options):
        seen.clear()
        geometry = Geometry.create(grid, **options)
        plan, tokens = plan_pairs(geometry, geometry.all_pairs(geometry.grid)), geometry.tokens(geometry.grid)
        x, table = (
            torch.empty(batch, tokens, 192, dtype=dtype, device="meta"),
            torch.empty(geometry.rows, 192, 192, device="meta"),
        )
        every_job(kernels, plan, 3, x.new_empty(batch, 3, tokens, tokens), x, x, x, table, table)
        return list(seen)

    return step


def test_launches_do_not_grow_with_the_offsets(launches):
    for grid in [(2, 2), (14, 14)]:
        names = Counter(kernel.__name__ for kernel, *_ in launches(grid, class_token=True))
        assert names.pop("add_segments", 0) <= 7
        assert names == {
            "pair_dots": 2,
            "weighted_sums": 1,
            "input_gradient": 3,
            "table_gradient": 3,
            "transpose_pairs": 5,
        }


def test_grids_are_within_the_launch_limit(launches):
    assert all(0 < programs < 2**31 for _, programs, *_ in launches((14, 14), batch=100_000))


@pytest.mark.parametrize(("setting", "precision"), [("highest", "ieee"), ("high", "tf32"), ("medium", "tf32")])
def test_float32_follows_the_matmul_precision(launches, setting, precision):
    torch.set_float32_matmul_precision(setting)
    try:
        seen = launches(2, dtype=torch.float32)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert {call[-1].precision for call in seen if call[0].__name__ in tiles.KERNELS} == {precision}


class TestTuning:
    JOB = tuning.Job("pair_dots", (), tiles.Widths(192, 192, 3, 2, "ieee"), torch.bfloat16, CPU, 64, False)
    FIRST, LAST = tiles.TILES["wide"]["pair_dots"]

    @pytest.fixture(autouse=True)
    def fresh(self, monkeypatch):
        self.tried, self.broken, self.now = [], set(), 0
        monkeypatch.setattr(tuning, "_best", {})
        monkeypatch.setattr(tuning, "_failures", {})
        monkeypatch.setattr(tuning, "perf_counter", lambda: self.now)

    def run(self, lines=tuning.FEWEST_LINES):
        def attempt(tile):
            self.tried.append(tile)
            self.now += 2 if tile == self.FIRST else 1
            if tile in self.broken:
                raise KernelError("too large")
            return tile

        self.tried.clear()
        return tuning.run(self.JOB, lines, attempt)

    def test_it_times_once_and_only_large_calls(self):
        assert (self.run(lines=5), self.tried) == (self.FIRST, [self.FIRST])
        assert self.run() == self.LAST
        assert (self.run(lines=10**9), self.tried) == (self.LAST, [self.LAST])

    def test_deterministic_mode_ignores_timings(self):
        assert self.run() == self.LAST
        torch.use_deterministic_algorithms(True)
        try:
            assert self.run() == self.FIRST
        finally:
            torch.use_deterministic_algorithms(False)

    def test_a_tile_that_fails_is_not_tried_again(self):
        self.broken = {self.FIRST}
        assert self.run(lines=5) == self.LAST
        assert (self.run(lines=5), self.tried) == (self.LAST, [self.LAST])
        self.broken.add(self.LAST)
        with pytest.raises(KernelError, match="too large"):
            self.run()


class TestFallback:
    """The CPU stands in for a GPU here, and the portable backend for kernels that work."""

    @pytest.fixture(autouse=True)
    def stand_in(self, monkeypatch):
        monkeypatch.setitem(dispatch._FASTEST, "cpu", "triton")
        monkeypatch.setattr(binding, "_first_failure", [])
        monkeypatch.setattr(kernels, "unsupported", lambda device, dtype: None)
        monkeypatch.setattr(kernels, "run", portable.run)
        dispatch._first_use.cache_clear()
        binding.warn_once.cache_clear()
        yield
        dispatch._first_use.cache_clear()

    def assert_falls_back(self, reason):
        layer, x = Translution(4, 2, 3), torch.randn(2, 3, 4)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for _ in range(2):
                assert_agrees(results(layer, x, "auto"), results(layer, x, "torch"), 0)
        assert [reason in str(warning.message) for warning in seen] == [True]
        with pytest.raises(RuntimeError, match=reason):
            results(layer, x, "triton")

    @pytest.mark.parametrize("dtype", kernels.DTYPES)
    def test_the_check_passes_and_draws_no_global_random_numbers(self, dtype):
        state = torch.get_rng_state()
        with torch.inference_mode(), torch.autocast("cpu"):
            assert dispatch.resolve("auto", CPU, dtype) == "triton"
        assert torch.equal(state, torch.get_rng_state())

    @pytest.mark.parametrize("factor", [1.1, torch.nan])
    def test_wrong_results(self, monkeypatch, factor):
        def wrong(form):
            return [x * factor if x is not None and form.job == "values_forward" else x for x in portable.run(form)]

        monkeypatch.setattr(kernels, "run", wrong)
        self.assert_falls_back("a result differed")

    @pytest.mark.parametrize("after_the_check", [False, True])
    def test_failed_builds(self, monkeypatch, after_the_check):
        def fail(form):
            raise KernelError(f"no compiler for {form.job}")

        if after_the_check:
            assert dispatch.resolve("auto", CPU, torch.float32) == "triton"
        monkeypatch.setattr(kernels, "run", fail)
        self.assert_falls_back("no compiler")


def test_without_triton_there_is_a_reason(monkeypatch):
    monkeypatch.delitem(sys.modules, "translution.ops.pairs.triton.launch", raising=False)
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    with pytest.raises(RuntimeError, match=r"backend='triton' cannot run: it needs Triton 3\.6"):
        Translution(4, 2, 3, backend="triton")(torch.ones(1, 3, 4))


def test_cpu_tensors_and_float64_are_refused(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("translution.ops.pairs.triton.launch"), "INTERPRETED", False)
    layer = Translution(4, 2, 3, backend="triton")
    with pytest.raises(RuntimeError, match="needs CUDA tensors, or TRITON_INTERPRET=1"):
        layer(torch.ones(1, 3, 4))
    with pytest.raises(RuntimeError, match=r"got torch\.float64"):
        layer.double()(torch.ones(1, 3, 4).double())


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("translution.ops.pairs.triton.launch"), "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    assert kernels.unsupported(torch.device("cuda"), torch.float16) is None
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "NVIDIA" in kernels.unsupported(torch.device("cuda"), torch.float16)


class Failing:
    """A kernel whose launches raise these errors, and then work."""

    __name__ = "kernel"

    def __init__(self, *errors):
        self.errors = list(errors)

    def __getitem__(self, grid):
        if self.errors:
            raise self.errors.pop()
        return lambda *arguments: None


def test_the_drivers_out_of_memory_is_pytorchs_and_passes(monkeypatch):
    launch = pytest.importorskip("translution.ops.pairs.triton.launch").launch
    monkeypatch.setattr(tuning, "_failures", {})
    kernel = Failing(RuntimeError("Triton Error [CUDA]: out of memory"))

    def attempt(tile):
        launch(kernel, 1, torch.ones(1))
        return tile

    with pytest.raises(torch.OutOfMemoryError):
        tuning.run(TestTuning.JOB, 5, attempt)
    assert tuning.run(TestTuning.JOB, 5, attempt) == TestTuning.FIRST


@pytest.mark.parametrize(
    "error", [RuntimeError("Failed to find C compiler. Please specify via CC"), subprocess.CalledProcessError(1, "gcc")]
)
def test_a_missing_compiler_or_header_is_named(error):
    with pytest.raises(KernelError, match=r"C compiler and Python\.h"):
        pytest.importorskip("translution.ops.pairs.triton.launch").launch(Failing(error), 1, torch.ones(1))


def test_a_captured_graph_keeps_its_indices_and_cannot_plan(monkeypatch):
    geometry = Geometry.create(5)
    PLANS.clear()
    plan = plan_pairs(geometry, geometry.all_pairs((5,)))
    indices = weakref.ref(upload.pair_tokens(plan, CPU)[0])
    monkeypatch.setattr(upload, "is_capturing", lambda device: True)
    upload.pair_tokens(plan, CPU)
    PLANS.clear()
    assert indices() is not None
    with pytest.raises(RuntimeError, match="run a step of this shape just before the capture"):
        upload.pair_tokens(plan, CPU)
