"""The kernels under AddressSanitizer, and wheels built with Clang, with a compiler that fails, and with none."""

import os
import platform
import sys
import zipfile

import pytest

from native.building import ROOT, build_kernels, needs, run, run_kernel_tests

pytestmark = pytest.mark.slow

# Imports the package from the working folder alone: -S keeps an editable install's hooks out.
USE_LAYERS = """
import sys
sys.path[1:] = sys.argv[1:]
import torch, translution
for mixer in ("alpha", "depthwise") * 2:
    translution.create_mixer(mixer, 8, 2, 9)(torch.randn(2, 9, 8)).sum().backward()
print(translution.__file__)
"""
WARNING = "RuntimeWarning: translution is using its slower, portable backend"


def build_wheel(folder, **environment):
    environment.setdefault("TRANSLUTION_REQUIRE_KERNELS", "")
    return run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, **environment)


def sanitizer():
    libraries = [run("g++", f"-print-file-name={name}").stdout.strip() for name in ("libasan.so", "libstdc++.so")]
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


def first_run(folder):
    """What the layers of the wheel in this folder print as warnings."""
    (wheel,) = folder.glob("translution-*-py3-none-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        modules = {name for name in archive.namelist() if name.endswith(".py")}
    assert modules == {path.relative_to(ROOT / "src").as_posix() for path in ROOT.glob("src/**/*.py")}
    done = run(sys.executable, "-S", "-c", USE_LAYERS, *sys.path, cwd=folder)
    assert done.stdout.startswith(str(folder))
    return done.stderr


@needs("g++")
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_kernels_under_address_sanitizer(tmp_path):
    build_kernels(tmp_path, "-DTRANSLUTION_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=g++")
    assert b"__asan_report" in (tmp_path / "libbaseline.so").read_bytes()
    run_kernel_tests(tmp_path, **sanitizer())


@needs("g++", "clang++")
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="emulates Linux on x86-64")
def test_avx512_and_amx_on_emulated_instructions(tmp_path):
    """The source is the same, but for the compiler's header. The sanitizer sees the tiles' loads, as they use memcpy.

    GCC takes minutes over vectors that are wider than the processor's.
    """
    header, source = ROOT / "tests/native/emulated/immintrin.h", ROOT / "csrc/kernels.cpp"
    flags = ["-std=c++17", "-O1", "-w", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden"]
    run("clang++", *flags, "-I", header.parent, "-include", header, source, "-o", tmp_path / "libbaseline.so")
    report = run_kernel_tests(tmp_path, "-k", "bfloat16 or every_kernel or random_attention", "-rs", **sanitizer())
    assert "needs AMX" not in report


@needs("clang++")
def test_a_wheel_built_with_clang(tmp_path):
    build_wheel(tmp_path, CXX="clang++", CXXFLAGS="-Werror", TRANSLUTION_REQUIRE_KERNELS=1)
    assert WARNING not in first_run(tmp_path)
    assert [path.name for path in tmp_path.glob("*/__init__.py")] == ["__init__.py"], "the wheel has a second package"
    kernels = tmp_path / "translution" / "kernels"
    built = (kernels / "libbaseline.so").read_bytes()
    assert b"libomp" not in built and b"libgomp" not in built
    assert sys.platform != "linux" or b"clang version" in built
    run_kernel_tests(kernels)


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ({"CXX": "no-such-compiler"}, "no C++ compiler was found"),
        ({"CXX": "false"}, "is not able to compile a simple test program"),
        ({"CXXFLAGS": "-DkVectors=+"}, "the compiler failed with: "),  # it passes CMake's checks, and fails on ours
    ],
    ids=["missing", "broken", "failing"],
)
def test_without_a_working_compiler_the_first_run_says_why(tmp_path, compiler, cause):
    build_wheel(tmp_path, **compiler)
    warnings = first_run(tmp_path)
    assert warnings.count(WARNING) == 1 and cause in warnings and "Install GCC or Clang" in warnings


def test_a_build_that_requires_the_kernels_fails_without_them(tmp_path):
    done = build_wheel(tmp_path, CXX="no-such-compiler", TRANSLUTION_REQUIRE_KERNELS=1, succeeds=False)
    assert "The CPU kernels were not built" in done.stdout + done.stderr


def test_make_gpu_starts_from_a_checkout_with_no_install():
    """-S keeps the editable install out, so the path must name the other packages."""
    packages = os.pathsep.join(path for path in sys.path if path.endswith("site-packages"))
    python = f"PYTHONPATH=$$PYTHONPATH:{packages} {sys.executable} -S"
    done = run("make", "gpu", f"PYTHON={python}", CUDA_VISIBLE_DEVICES="", succeeds=False)
    assert "this needs a CUDA device" in done.stderr
