"""Arrays that stay on disk."""

import hashlib
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from translution.data.cache import remembered
from translution.data.options import MAX_EXAMPLE_VALUES

MAX_ARRAY_BYTES = 2**40
MAX_EXAMPLES = 10**8
_BLOCK = 2**20


@dataclass(frozen=True)
class MappedArray:
    """An array inside a file. Each read copies only its rows, so that no page stays resident."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    def rows(self, start: int, stop: int) -> np.ndarray:
        """A copy of `array[start:stop]` in the machine's byte order, for `0 <= start < stop <= len(array)`."""
        stop, width = min(stop, len(self)), math.prod(self.shape[1:])
        with open(self.path, "rb") as file:
            if self.fortran:
                return np.array(np.memmap(file, self.dtype, "r", self.offset, self.shape, "F")[start:stop], self.native)
            file.seek(self.offset + start * width * self.dtype.itemsize)
            rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
            if file.readinto(rows.reshape(-1).view(np.uint8).data) < rows.nbytes:
                raise ValueError(f"{self.path} was cut short while it was in use")
        return rows.astype(self.native, copy=False)

    @property
    def native(self) -> np.dtype:
        return self.dtype.newbyteorder("=")

    def blocks(self) -> Iterator[np.ndarray]:
        """All the rows, about a megabyte at a time."""
        count = max(1, _BLOCK // (math.prod(self.shape[1:]) * self.dtype.itemsize))
        return (self.rows(start, start + count) for start in range(0, len(self), count))

    def digest(self) -> bytes:
        """A hash of the shape and the contents."""
        size, header = math.prod(self.shape) * self.dtype.itemsize, (self.shape, self.dtype.str, self.fortran)

        def compute() -> bytes:
            digest = hashlib.sha256(repr(header).encode())
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                for start in range(0, size, _BLOCK):
                    digest.update(file.read(min(_BLOCK, size - start)))
            return digest.digest()

        return remembered([self.path], (header, self.offset), compute)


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
    while left and (block := source.read(min(left, _BLOCK))):
        left -= target.write(block)
    if left:
        raise ValueError(f"{name} is truncated: its header promises {size:,} bytes of data, it holds {size - left:,}")
    if source.read(1):
        raise ValueError(f"{name} holds more than the {size:,} bytes of data that its header promises")
