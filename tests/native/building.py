"""Runs builds, and the kernels' tests on what they built. As a plugin of pytest, it leaves only those tests."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cmake
import pytest

ROOT = Path(__file__).resolve().parents[2]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def run(*command, cwd=ROOT, succeeds=True, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def build_kernels(folder, *settings):
    program = Path(cmake.CMAKE_BIN_DIR, "cmake")
    run(program, "-S", ROOT / "csrc", "-B", folder, *settings)
    run(program, "--build", folder, "--parallel", "2")


def run_kernel_tests(folder, *options, **environment):
    command = sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", "-p", "native.building"
    command += options
    done = run(*command, "-m", "not slow", "tests/ops", "tests/native", TRANSLUTION_KERNELS=folder, **environment)
    assert " passed" in done.stdout
    return done.stdout


def pytest_collection_modifyitems(items):
    items[:] = [
        item for item in items if "instruction_set" in item.fixturenames or re.search("native|kernel", item.name)
    ]
