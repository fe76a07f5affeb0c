"""Finds the libraries built from `csrc/`, and loads the one for this processor."""

import ctypes
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch

import translution

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_SCALARS = {"Index": ctypes.c_int64, "double": ctypes.c_double}


@cache
def libraries() -> dict[str, ctypes.CDLL]:
    """The kernels for each instruction set that this processor runs, slowest first. OSError says why there are none."""
    # An editable install spreads the package over two folders.
    roots = [Path(root, "kernels") for root in translution.__path__]
    for folder in [Path(os.environ["TRANSLUTION_KERNELS"])] if "TRANSLUTION_KERNELS" in os.environ else roots:
        if (folder / "libbaseline.so").is_file():
            names = INSTRUCTION_SETS[: ctypes.CDLL(str(folder / "libbaseline.so")).processor_level() + 1]
            return {name: ctypes.CDLL(str(folder / f"lib{name}.so")) for name in names}
    raise OSError("the CPU kernels were not built; install GCC or Clang, then reinstall translution")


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
