"""Runs the kernels' tests under Triton's interpreter, in a process that no other test shares."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)], ids=["quick", "thorough"])
def test_kernels_in_the_interpreter(marks):
    kernels = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_windows.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, *kernels]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": "", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
