"""Compiles what a step would launch, for a chip that is not here, and prints one line of JSON for each build.

Usage: compile_ahead.py CAPABILITY CASE..., where a case is DTYPE,WIDTH,HEADS,BATCH,TILES. DTYPE may be tf32. TILES is
"every" for each tile of each kernel, "first" for a whole step with the first tiles, or "window2" for the depthwise
layer's kernels on two axes. It replaces Triton's driver, so it needs a process of its own.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from translution.geometry import Geometry, plan_pairs
from translution.geometry.stencil import Stencil
from translution.ops.pairs import triton as backend
from translution.ops.pairs.definition import JOBS, KEYS, QUERIES, Form
from translution.ops.pairs.triton import launch, tiles, tuning
from translution.ops.window import triton as window
from translution.ops.window.definition import Window


class AbsentChip:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def resources(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name.lower(): int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", usage)}


def build(case, kernel, programs, *arguments, **options):
    """Stands in for a launch. Triton specialises on the arguments exactly as it would on the chip."""
    compiled = kernel.warmup(*arguments, grid=(programs,), **options)
    ptx = compiled.asm["ptx"]
    facts = {
        "case": case,
        "kernel": kernel.__name__,
        **options,
        "shared": compiled.metadata.shared,
        **resources(compiled.asm["cubin"]),
        "tensor_cores": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)\S*\.f32\.(\w+)\.\2", ptx))),
        "narrow_stores": len(re.findall(r"st\.global\.b16", ptx)),
        "atomics": bool(re.search(r"\s(atom|red)\.", ptx)),
    }
    print(json.dumps(facts))


def compile_windows(x, heads, rank):
    """The convolution with RoPE, RoPE alone, and the gated sum, which on one axis has documents."""
    grid, width = [(196,), (14, 14), (4, 7, 7)][rank - 1], x.shape[2]
    near = Window(Stencil.of_radius(Geometry.create(grid, class_token=True), 1, 1), grid, (0, 197), (width,))
    turned = near._replace(widths=(width,) * 4, head_dim=width // heads)
    wide, weight = x.repeat(1, 1, 4), torch.empty(3**rank, 4 * width, device="meta")
    for taps in (weight, None):
        window.backward(window.forward(wide, taps, None, None, turned), wide, taps, None, turned)
    inputs = x.float(), weight[:, :width]
    near = near._replace(documents=x.new_empty(x.shape[:2], dtype=torch.long) if rank == 1 else None)
    window.backward(window.forward(*inputs, x, x, near), *inputs, x, near)


def compile_case(dtype, width, heads, batch, which):
    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    dtype, width, heads, batch = getattr(torch, dtype.replace("tf32", "float32")), int(width), int(heads), int(batch)
    geometry = Geometry.create((14, 14), class_token=True)
    plan = plan_pairs(geometry, geometry.all_pairs((14, 14)))
    x = torch.empty(batch, 197, width, dtype=dtype, device="meta")
    weights, table = x.new_empty(batch, heads, 197, 197), torch.empty(geometry.rows, width, width, device="meta")
    if which.startswith("window"):
        return compile_windows(x, heads, int(which[-1]))
    if which == "first":
        for job in JOBS:
            backend.run(Form(job, plan, heads, (weights, x, x, table if "scores" in job else None, table)))
        return
    call = launch.Call(Form("scores_backward", plan, heads, (weights, x, x, table, table)))
    queries, keys, weights = call.side(QUERIES), call.side(KEYS), call.by_pair(weights)
    largest = {  # each kernel with all its tables, which takes the most shared memory
        "pair_dots": (queries, keys),
        "weighted_sums": (weights, keys),
        "input_gradient": (weights, queries, keys),
        "table_gradient": (weights, queries, keys, table),
    }
    for kernel, arguments in largest.items():
        for tile in tiles.TILES[call.widths.kind][kernel]:
            with tuning.trying(tile):
                getattr(call, kernel)(*arguments)


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentChip(int(sys.argv[1])))
    torch.use_deterministic_algorithms(True)  # nothing runs, so nothing can be timed
    for case in sys.argv[2:]:
        launch.launch = window.launch = partial(build, case)
        compile_case(*case.split(","))
