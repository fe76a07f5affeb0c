"""The kernels under AddressSanitizer, and wheels built with and without a compiler."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import cmake
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
# Imports the package from the working folder alone: -S keeps an editable install's hooks out.
USE_LAYER = """
import sys
sys.path[1:] = sys.argv[1:]
import torch, translution
from translution.ops.dispatch import resolve
x = torch.randn(2, 9, 8)
for _ in range(2):
    translution.AlphaTranslution(8, 2, 9)(x).sum().backward()
print(resolve("auto", x.device, x.dtype), translution.__file__)
"""


def run(*command, cwd=ROOT, **environment):
    done = subprocess.run([*map(str, command)], cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_kernels_under_address_sanitizer(tmp_path):
    program = Path(cmake.CMAKE_BIN_DIR, "cmake")
    run(program, "-S", ROOT, "-B", tmp_path, "-DTRANSLUTION_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=g++")
    run(program, "--build", tmp_path, "--parallel", "2")
    assert b"__asan_report" in (tmp_path / "libbaseline.so").read_bytes()
    libraries = [run("g++", f"-print-file-name={name}").stdout.strip() for name in ("libasan.so", "libstdc++.so")]
    tests = ["tests/ops/test_backends.py", "tests/ops/test_primitives.py", "tests/ops/test_window.py"]
    chosen = "not portable and not torch and not EachBackend"
    done = run(
        *(sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", *tests, "-k", chosen),
        TRANSLUTION_KERNELS=str(tmp_path),
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",
    )
    assert " passed" in done.stdout


@pytest.mark.parametrize("compiler", [True, False])
def test_wheel(tmp_path, compiler):
    # This is what CMake's search leaves on a machine that has no compiler.
    settings = [] if compiler else ["--config-settings=cmake.define.CMAKE_CXX_COMPILER=NOTFOUND"]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, *settings, ROOT)
    (wheel,) = tmp_path.glob("translution-*-py3-none-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    done = run(sys.executable, "-S", "-c", USE_LAYER, *sys.path, cwd=tmp_path)
    assert done.stdout.startswith(f"{'native' if compiler else 'torch'} {tmp_path}")
    assert done.stderr.count("RuntimeWarning: translution is using its slower, portable backend") == (not compiler)
