"""`make gpu`: the GPU tests, the targets and a sweep of the tiles, in one run that writes its figures to a file.

It uses argparse rather than the command line's parser, so that it runs from a bare checkout with few packages.
"""

import argparse
import gc
import json
import multiprocessing
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from gpu_figures import sweep, targets
from gpu_figures.targets import Figures, Setup
from translution.bench import measure

FORMAT = "translution-gpu"
VERSION = 1
TEST_SECONDS = 300
LAST_START = 400  # seconds after which no further part of the sweep starts, so that the run ends within eight minutes


def workers() -> int:
    """Processes that compile at once. Each may take a few GB of the card."""
    return max(min(multiprocessing.cpu_count() // 2, int(torch.cuda.mem_get_info()[0] // 8e9)), 1)


def run_tests(folder: Path, processes: int) -> Figures:
    parallel = ["-n", str(processes)] if processes > 1 and find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--durations=5", "-m", "gpu", *parallel, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as tests:
        try:
            output = tests.communicate(timeout=TEST_SECONDS)[0]
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # on which pytest reports the tests so far
            output = tests.communicate()[0]
    if tests.returncode:
        raise RuntimeError(f"the GPU tests failed:\n{output}")
    return {"summary": output.strip().splitlines()[-1]}


def compile_all(setup: Setup, processes: int) -> Figures:
    """Fills Triton's cache on disk, many builds at a time. One process alone would compile for minutes."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(sweep.warm, setup, case, tile) for case, tile in sweep.trials(setup)]
        return {"trials": len(jobs), "errors": [repr(error) for job in jobs if (error := job.exception())]}


def run(setup: Setup, out: Path, first: dict[str, Callable[[], Figures]]) -> bool:
    """Runs the `first` parts, the targets and the sweep, and says if none failed. A missed target is no failure."""
    machine = measure.machine(setup.device) | {"triton": version("triton"), "dtype": str(setup.dtype)}
    report: dict[str, Any] = {"format": FORMAT, "version": VERSION, "machine": machine, "parts": {}}
    parts = first | {name: partial(target, setup) for name, target in targets.TARGETS.items()}
    optional = {
        f"sweep: {case.mixer}, {case.label}, {tile}": partial(sweep.time_tile, setup, case, tile)
        for case, tile in sweep.trials(setup)
    }
    began = time.monotonic()
    for name, part in (parts | optional).items():
        start = time.monotonic()
        try:
            figures = {"skipped": "out of time"} if name in optional and start - began > LAST_START else part()
        except Exception:  # a GPU is seldom at hand, so one failure must not cost the other figures
            figures = {"failure": traceback.format_exc()}
        report["parts"][name] = figures | {"wall_seconds": round(time.monotonic() - start, 1)}
        out.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        brief = {key: value for key, value in figures.items() if not isinstance(value, list)}
        print(f"{name}: {figures.get('failure') or json.dumps(brief, ensure_ascii=False)}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()  # other processes need the card too
    return not any("failure" in figures for figures in report["parts"].values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-figures.json"), help="where to write the figures")
    parser.add_argument("--tests", type=Path, help="a folder whose tests marked gpu to run first")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, f"this needs a CUDA device, and torch {torch.__version__} finds none\n")
    setup, processes = targets.H100, workers()
    first: dict[str, Callable[[], Figures]] = {"compile": partial(compile_all, setup, processes)}
    if options.tests is not None:
        first["tests"] = partial(run_tests, options.tests, processes)
    first["whole steps"] = partial(targets.whole_steps, setup)
    return 0 if run(setup, options.out, first) else 1


if __name__ == "__main__":
    sys.exit(main())
