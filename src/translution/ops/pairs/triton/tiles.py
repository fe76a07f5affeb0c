"""The short lists of tiles, and how a tile cuts one layer's widths and batch into blocks."""

from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

NARROW = 32  # a table up to this square is one block, as α's are
WIDEST_HELD = 384  # bytes in a line of input, up to which a matrix's slab fits in shared memory whole


class Tile(NamedTuple):
    lines: int  # a line is one sample of one token or pair
    warps: int
    stages: int  # a load through an index takes two of them, so 3 is double buffering and 5 is triple
    block: int = 64  # the most columns in a chunk or a slab
    kept: int = 3  # the most accumulators in a program
    hold: bool = True  # whether to load a matrix's slab in one go, where it fits


KERNELS = ("pair_dots", "weighted_sums", "input_gradient", "table_gradient")

# The first that fits serves until timing finds a better one. The last fits the 99 kB of consumer cards.
TILES: dict[str, dict[str, tuple[Tile, ...]]] = {
    "narrow": {
        "pair_dots": (Tile(128, 4, 5), Tile(64, 2, 3)),
        "weighted_sums": (Tile(128, 4, 5), Tile(64, 2, 3)),
        "input_gradient": (Tile(128, 4, 5), Tile(64, 2, 3)),
        "table_gradient": (Tile(64, 2, 5), Tile(128, 4, 3)),
    },
    "wide": {
        "pair_dots": (Tile(64, 4, 5), Tile(128, 8, 3, hold=False)),
        "weighted_sums": (Tile(128, 8, 5), Tile(64, 4, 3)),
        "input_gradient": (Tile(128, 8, 3), Tile(64, 4, 3, hold=False)),
        "table_gradient": (Tile(64, 4, 5), Tile(32, 4, 3)),
    },
    "float32": dict.fromkeys(KERNELS, (Tile(64, 4, 3, block=32, kept=2, hold=False),)),
}


class Widths(NamedTuple):
    """All that a kernel is compiled for, but for its tile and the batch."""

    width_in: int
    width_out: int
    heads: int
    itemsize: int
    precision: str  # of float32 products

    @property
    def kind(self) -> str:
        if self.itemsize == 4:
            return "float32"
        return "narrow" if max(self.width_in, self.width_out) <= NARROW else "wide"


class Constants(SimpleNamespace):
    """A kernel's compile-time constants. Triton tells its builds apart by their hash and their text."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(vars(self).values()))


class Blocks(Constants):
    """A matrix's inputs are cut into chunks, and its outputs into slabs.

    A slab holds several narrow heads, each padded to a power of two, or one of a wide head's `parts`. A tile's lines
    are `group` tokens or pairs, times `samples`.
    """

    def __init__(self, kernel: str, tile: Tile, widths: Widths, batch: int) -> None:
        self.width_in, self.width_out, self.heads, itemsize, self.precision = widths
        self.head_dim, self.lines = self.width_out // self.heads, tile.lines
        self.stages = tile.stages  # named at each loop, or Triton would prefetch only the operands of products
        self.hold = tile.hold and self.width_in * itemsize <= WIDEST_HELD
        self.chunk = min(max(power_of_two(self.width_in), 16), tile.block)  # tensor cores take no block under 16
        self.slab_dim = min(power_of_two(self.head_dim), tile.block)
        self.slab = min(max(power_of_two(self.heads) * self.slab_dim, 16), tile.block)
        self.slab_heads, self.parts = self.slab // self.slab_dim, ceil_div(self.head_dim, self.slab_dim)
        self.chunks = ceil_div(self.width_in, self.chunk)
        self.slabs = ceil_div(self.heads, self.slab_heads) * self.parts
        accumulators = self.slabs if kernel == "weighted_sums" else self.chunks
        self.shares = ceil_div(accumulators, tile.kept)  # programs that divide those between them
        self.kept = ceil_div(accumulators, self.shares)
        # Many samples pad the batch. Many tokens idle more often, as they do not all have a partner at each offset.
        options = [2**bit for bit in range(tile.lines.bit_length())]
        self.samples = min(options, key=lambda n: ceil_div(batch, n) * n * (tile.lines / n + 16) ** 0.75)
        self.group = tile.lines // self.samples


cut = lru_cache(maxsize=1024)(Blocks)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
