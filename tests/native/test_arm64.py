"""The arm64 build against the float64 reference. The layers run here, and each call of a kernel runs under QEMU."""

import ctypes
import re
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings

from cases import assert_matches_reference, layers
from native.building import ROOT, build_kernels, needs, run
from native.test_kernels import check_every_kernel
from translution.ops import library
from translution.ops.pairs import native

COMPILER = "aarch64-linux-gnu-g++"
pytestmark = [pytest.mark.slow, needs(COMPILER, "qemu-aarch64")]

KERNELS = set(re.findall(r"EXPORT int (\w+)\(const \w*Call\* call", (ROOT / "csrc" / "kernels.cpp").read_text()))
ARRAY_BYTES = {
    "runs": lambda call: 32 * call.run_count,
    "key_rows": lambda call: 8 * call.keys,
}  # no tensors hold these


def pointers(value, place=0):
    """The place of each pointer in a struct, its address, and its bytes if no tensor holds it."""
    if isinstance(value, ctypes.Array):
        for index, element in enumerate(value):
            yield from pointers(element, place + index * ctypes.sizeof(value._type_))
    for name, kind in getattr(value, "_fields_", ()):
        member, at = getattr(value, name), place + getattr(type(value), name).offset
        if kind is not ctypes.c_void_p:
            yield from pointers(member, at)
        elif member:
            yield at, member, ARRAY_BYTES[name](value) if name in ARRAY_BYTES else None


class Emulated:
    """Stands in for a library. It copies a call and all that it points to into the emulator, and the results back."""

    def __init__(self, process):
        self.process, self.fields = process, library.libraries()["baseline"].fields
        self.storages, self.called = {}, set()
        vars(self).update({name: partial(self.call, name) for name in KERNELS})

    def bfloat16_products(self):
        return native.EXACT

    def note(self, tensor):
        """Replaces `Tensor.data_ptr`."""
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = storage  # held, so that no address is used twice
        return torch._C.TensorBase.data_ptr(tensor)

    def block_around(self, address):
        start = max(start for start in self.storages if start <= address)
        assert address < start + self.storages[start].nbytes()
        return start, self.storages[start].nbytes()

    def call(self, name, reference, element_bytes=0):
        memory, blocks, places = bytearray(reference._obj), {}, []
        for place, address, size in pointers(reference._obj):
            block = self.block_around(address) if size is None else (address, size)
            if block not in blocks:
                blocks[block] = len(memory)
                memory += ctypes.string_at(*block) + bytes(-block[1] % 8)
            struct.pack_into("q", memory, place, blocks[block] + address - block[0])
            places.append(place // 8)
        header = struct.pack(
            f"32s{3 + len(places)}q", name.encode(), element_bytes, len(places), len(memory) // 8, *places
        )
        self.process.stdin.write(header + memory)
        self.process.stdin.flush()
        (status,), memory = struct.unpack("q", self.process.stdout.read(8)), self.process.stdout.read(len(memory))
        for (start, size), place in blocks.items():
            ctypes.memmove(start, memory[place : place + size], size)
        self.called.add(name)
        return status


@pytest.fixture
def arm64(tmp_path, monkeypatch, threads):
    build_kernels(
        tmp_path, "-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_CXX_COMPILER={COMPILER}", "-DCMAKE_CXX_FLAGS=-Werror"
    )
    (built,) = tmp_path.glob("*.so")
    assert re.search(r"fmla\s+v\d+\.4s", run("aarch64-linux-gnu-objdump", "-d", built).stdout), "no NEON products"
    run(COMPILER, Path(__file__).with_name("remote.cpp"), "-o", tmp_path / "remote")
    system = Path(run(COMPILER, "-print-file-name=libc.so.6").stdout.strip()).resolve().parents[1]
    command = ["qemu-aarch64", "-L", system, tmp_path / "remote", built]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        emulated = Emulated(process)
        monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: emulated.note(tensor))
        monkeypatch.setattr(library, "libraries", lambda: {"baseline": emulated})
        monkeypatch.delenv("TRANSLUTION_ISA", raising=False)
        library.kernels.cache_clear()
        threads(3)
        yield emulated
        library.kernels.cache_clear()
    assert process.returncode == 0


@settings(max_examples=30)
@given(case=layers(batches=(1, 2, 5, 17)))
def check_random_layers(case):
    layer, x, call = case
    assert_matches_reference(layer, x, "native", **call)


def test_every_kernel(arm64):
    """One test, so that one process builds the library."""
    check_random_layers()
    check_every_kernel()
    assert arm64.called == KERNELS and len(KERNELS) >= 10
