"""Finds the libraries built from `csrc/`, and loads the one for this processor."""

import ctypes
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

import translution

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_SCALARS = {"Index": ctypes.c_int64, "double": ctypes.c_double}
_REMEDY = (
    "Install GCC or Clang (on macOS: xcode-select --install), or name another compiler in CXX, "
    "then install translution again with pip's --force-reinstall --no-deps --no-cache-dir"
)


@cache
def libraries() -> dict[str, ctypes.CDLL]:
    """The kernels for each instruction set that this processor runs, slowest first. OSError says why there are none."""
    # An editable install spreads the package over two folders.
    folders = [Path(root, "kernels") for root in translution.__path__]
    if chosen := os.environ.get("TRANSLUTION_KERNELS"):
        folders = [Path(chosen)]
    for folder in folders:
        if (folder / "libbaseline.so").is_file():
            return _load(folder)
        if (log := folder / "failure.txt").is_file():  # written by CMakeLists.txt
            cause = log.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
            raise OSError(f"the CPU kernels were not built, as {cause} (the log is {log}). {_REMEDY}")
    if chosen:
        raise OSError(f"TRANSLUTION_KERNELS names {chosen}, which holds no libbaseline.so")
    raise OSError("this install has no CPU kernels, which pip builds on Linux and macOS")


def _load(folder: Path) -> dict[str, ctypes.CDLL]:
    level = ctypes.CDLL(str(folder / "libbaseline.so")).processor_level()
    paths = {name: folder / f"lib{name}.so" for name in INSTRUCTION_SETS[: level + 1]}
    loaded = {name: ctypes.CDLL(str(path)) for name, path in paths.items() if path.is_file()}
    # A search from PyTorch's own module finds the OpenMP runtime that it uses, even if the process has others.
    with suppress(AttributeError):  # it has none, so the kernels start their own threads
        runtime = ctypes.CDLL(torch._C.__file__)
        for library in loaded.values():
            library.lend_threads(runtime.GOMP_parallel, runtime.omp_get_thread_num, runtime.omp_get_num_threads)
    return loaded


def instruction_set() -> str:
    """The fastest instruction set, or the one that TRANSLUTION_ISA names."""
    name = os.environ.get("TRANSLUTION_ISA") or [*libraries()][-1]
    if name not in libraries():
        raise ValueError(f"TRANSLUTION_ISA must be one of {', '.join(libraries())} on this processor, got {name!r}")
    return name


@cache
def kernels() -> ctypes.CDLL:
    return libraries()[instruction_set()]


@cache
def struct(name: str) -> Any:
    """The ctypes form of a struct in `csrc/`, built from its declarations. Members that are left out are zero."""
    declared = libraries()["baseline"].fields
    declared.restype = ctypes.c_char_p
    fields = []
    for declaration in declared(name.encode()).decode().split(";")[:-1]:
        kind, members = re.findall(r"(?:const )?(\w+)(.*)", declaration)[0]
        for pointer, member, count in re.findall(r"(\*?) ?(\w+)(?:\[(\d+)\])?", members):
            element: Any = ctypes.c_void_p if pointer else _SCALARS.get(kind) or struct(kind)
            fields.append((member, element * int(count) if count else element))
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


@cache
def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it needs CPU tensors, got {device}"
    try:
        libraries()
    except OSError as error:
        return str(error)
    return None
