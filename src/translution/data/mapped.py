"""Arrays that stay on disk."""

import hashlib
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from translution.data.cache import remembered
from translution.data.options import MAX_EXAMPLE_VALUES

MAX_ARRAY_BYTES = 2**40
MAX_EXAMPLES = 10**8
_BLOCK = 2**16
_BLOCKS_HASHED = 1024


@dataclass(frozen=True)
class MappedArray:
    """An array inside a file. Each read maps only its rows and unmaps them, so that no page stays resident."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    def rows(self, start: int, stop: int) -> np.ndarray:
        """A copy of `array[start:stop]` in the machine's byte order, for `0 <= start < stop <= len(array)`."""
        mapped: np.ndarray
        with open(self.path, "rb") as file:
            if self.fortran:
                mapped = np.memmap(file, self.dtype, "r", self.offset, self.shape, "F")[start:stop]
            else:
                offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
                mapped = np.memmap(file, self.dtype, "r", offset, (stop - start, *self.shape[1:]))
        return np.array(mapped, self.dtype.newbyteorder("="), order="C")

    def digest(self, version: int) -> bytes:
        """A hash of the shape and the contents. Of more than 64 MiB, version 1 takes 64 MiB spread evenly."""
        size = math.prod(self.shape) * self.dtype.itemsize
        stride = max(_BLOCK, size // _BLOCKS_HASHED) if version == 1 else _BLOCK
        header = self.shape if version == 1 else (self.shape, self.dtype.str, self.fortran)

        def compute() -> str:
            digest = hashlib.sha256(repr(header).encode())
            with open(self.path, "rb") as file:
                for start in range(0, size, stride):
                    file.seek(self.offset + start)
                    digest.update(file.read(min(_BLOCK, size - start)))
            return digest.hexdigest()

        return bytes.fromhex(remembered([self.path], (header, self.offset, stride), compute))


def checked_size(name: str, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """The bytes of an array whose header has just been read, if it is within the limits."""
    size = math.prod(shape) * dtype.itemsize
    if not shape or min(shape) < 1:
        raise ValueError(f"{name} holds no examples: its shape is {shape}")
    if size > MAX_ARRAY_BYTES or shape[0] > MAX_EXAMPLES or math.prod(shape[1:]) > MAX_EXAMPLE_VALUES:
        raise ValueError(
            f"{name} has shape {shape}, past the limits of {MAX_EXAMPLES:,} examples, "
            f"{MAX_EXAMPLE_VALUES:,} values in each and {MAX_ARRAY_BYTES // 2**40} TiB in all"
        )
    return size


def unpack(name: str, source: IO[bytes], target: IO[bytes], size: int) -> None:
    """Copies the `size` bytes that a header promised. Reads to the end, where archives verify their checksum."""
    if size > (free := shutil.disk_usage(Path(target.name).parent).free):
        raise OSError(f"{name} unpacks to {size:,} bytes and the disk has {free:,} free")
    left = size
    while left and (block := source.read(min(left, 16 * _BLOCK))):
        left -= target.write(block)
    if left:
        raise ValueError(f"{name} is truncated: its header promises {size:,} bytes of data, it holds {size - left:,}")
    if source.read(1):
        raise ValueError(f"{name} holds more than the {size:,} bytes of data that its header promises")
