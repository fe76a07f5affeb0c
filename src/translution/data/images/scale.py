"""Which value of a pixel is white."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from translution.data.arrays.source import SEQUENCES


@dataclass(frozen=True)
class Scale:
    white: float = 255.0
    eight_bit: bool = True  # whether 8-bit pixels run up to 255 whatever `white` is, as they do in picture files
    deep: bool = False  # whether picture files of more than 8 bits keep their values
    wide: bool = False  # whether values vary by too little beside their size for float32

    @classmethod
    def of(cls, ends: Sequence[float], *, files: bool) -> Self:
        """From the least and the greatest value of each example that is not 8-bit."""
        if not ends:
            return cls()
        peak = max(map(abs, ends))
        white = 1.0 if 0.1 < peak <= 1 or peak == 0 else 255.0 if 128 <= peak <= 255 else float(f"{peak:.4g}")
        return cls(
            white, eight_bit=files, deep=files or white not in (1, 255), wide=max(ends) - min(ends) < 1e-3 * peak
        )

    def misreads(self, peak: float) -> bool:
        """Whether values up to `peak` are on a scale of 1 where this is 255, or the reverse."""
        return (self.white == 255 and 0 < peak <= 1) or (self.white == 1 and peak > 32)

    def check(self, name: str, peak: float, *, eight_bit: bool = False) -> None:
        if peak > 4 * self.white if eight_bit else self.misreads(peak):
            raise ValueError(f"{name} holds values up to {peak:g}, but training's ran up to {self.white:g}; rescale it")

    def applied(self, name: str, raw: np.ndarray) -> np.ndarray:
        """As uint8 on which 255 is white, or else as floats on which 1 is."""
        if raw.dtype == np.uint8:
            if self.eight_bit or self.white == 255 or (self.white == 1 and raw.max() > 1):
                return raw
            self.check(name, raw.max(), eight_bit=True)
        return np.divide(
            finite(name, raw),
            self.white,
            dtype=np.float64 if self.wide or not 1e-30 < self.white < 1e30 else np.float32,
        )


def finite(name: str, example: np.ndarray) -> np.ndarray:
    if example.dtype.kind == "f" and not np.isfinite(example).all():
        raise ValueError(f"{name} holds NaN or infinity" + f"; {SEQUENCES}" * (example.shape[2:] == (1,)))
    return example
