"""Every kernel compiles for an A100 and an H100, in each dtype and tile, with no GPU here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from translution.ops.pairs.triton import tiles

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # the most that one program may have
CONSUMER_CARD = 99 * 1024
OPERANDS = {"bfloat16": "bf16", "float16": "f16", "tf32": "tf32", "float32": None}


def compile_ahead(capability, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability), *cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_fit(builds, capability):
    assert {build["kernel"] for build in builds} == {*tiles.KERNELS, "transpose_pairs", "add_segments"}
    for build in builds:
        assert build["shared"] <= SHARED_MEMORY[capability] and not build["atomics"], build
        operand = OPERANDS[build["case"].split(",")[0]]
        if build["kernel"] in tiles.KERNELS:
            assert {found for _, found in build["tensor_cores"]} == {operand} - {None}, build


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("dtypes", [("bfloat16",), ("float16",), ("float32", "tf32")], ids="-".join)
def test_every_tile(capability, dtypes):
    kinds = {"192,3,64": "float32"} if "float32" in dtypes else {"192,3,64": "wide", "24,3,256": "narrow"}
    cases = {f"{dtype},{shape},every": kind for dtype in dtypes for shape, kind in kinds.items()}
    builds = compile_ahead(capability, cases)
    assert_fit(builds, capability)
    for case, kind in cases.items():
        for kernel, listed in tiles.TILES[kind].items():
            own = [build for build in builds if (build["case"], build["kernel"]) == (case, kernel)]
            assert [(b["num_warps"], b["num_stages"]) for b in own] == [(t.warps, t.stages) for t in listed]
            assert capability != 80 or own[-1]["shared"] <= CONSUMER_CARD, own[-1]


@pytest.mark.parametrize(
    ("capability", "case"), [(90, "192,3,64"), (90, "384,6,64"), (90, "24,3,256"), (80, "100,4,1"), (80, "21,3,5")]
)
def test_a_whole_step(capability, case):
    """This adds the builds in which a side has no table, and other widths and batches."""
    builds = compile_ahead(capability, [f"bfloat16,{case},first"])
    assert {build["kernel"] for build in builds} >= set(tiles.KERNELS)
    for build in builds:
        assert build["shared"] <= SHARED_MEMORY[capability], build
        if case == "192,3,64" and build["kernel"] in tiles.KERNELS:
            assert build["tensor_cores"] == [["wgmma.mma_async", "bf16"]] and not build["stack"], build


@pytest.mark.parametrize(
    ("capability", "case"),
    [(90, "bfloat16,192,3,64,window2"), (80, "float32,21,3,5,window3"), (90, "float32,1,1,1,window1")],
)
def test_the_window_kernels(capability, case):
    builds = compile_ahead(capability, [case])
    assert {build["kernel"] for build in builds} == {"window_sums", "window_gradients"}
    for build in builds:
        assert not build["atomics"] and not build["narrow_stores"], build
        assert "192" not in case or not build["stack"], build
