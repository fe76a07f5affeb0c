"""The short lists of tiles, and how a tile cuts one layer's widths and batch into blocks."""

from dataclasses import dataclass
from functools import lru_cache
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


@dataclass(frozen=True)
class Blocks:
    """A kernel's compile-time constants.

    A matrix's inputs are cut into chunks, and its outputs into slabs. A slab holds several narrow heads, each padded to
    a power of two, or one part of a wide head. A tile's lines are `group` tokens or pairs, times `samples`.
    """

    width_in: int
    width_out: int
    heads: int
    head_dim: int
    precision: str
    stages: int  # named at each loop, or Triton would prefetch only the operands of products
    lines: int
    group: int
    samples: int
    chunk: int
    chunks: int
    slab: int
    slabs: int
    slab_heads: int
    slab_dim: int
    parts: int
    kept: int  # accumulators in one program: slabs in `weighted_sums`, chunks in the gradients
    shares: int  # programs that divide the slabs or chunks between them
    hold: bool


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@lru_cache(maxsize=1024)
def cut(kernel: str, tile: Tile, widths: Widths, batch: int) -> Blocks:
    width_in, width_out, heads, itemsize, precision = widths
    head_dim = width_out // heads
    chunk = min(max(power_of_two(width_in), 16), tile.block)  # tensor cores take no block under 16
    slab_dim = min(power_of_two(head_dim), tile.block)
    slab = min(max(power_of_two(heads) * slab_dim, 16), tile.block)
    slab_heads, parts = slab // slab_dim, ceil_div(head_dim, slab_dim)
    chunks, slabs = ceil_div(width_in, chunk), ceil_div(heads, slab_heads) * parts
    accumulators = slabs if kernel == "weighted_sums" else chunks
    shares = ceil_div(accumulators, tile.kept)
    # Many samples pad the batch. Many tokens idle more often, as they do not all have a partner at each offset.
    options = [2**bit for bit in range(tile.lines.bit_length())]
    samples = min(options, key=lambda count: ceil_div(batch, count) * count * (tile.lines / count + 16) ** 0.75)
    return Blocks(
        width_in=width_in,
        width_out=width_out,
        heads=heads,
        head_dim=head_dim,
        precision=precision,
        stages=tile.stages,
        lines=tile.lines,
        group=tile.lines // samples,
        samples=samples,
        chunk=chunk,
        chunks=chunks,
        slab=slab,
        slabs=slabs,
        slab_heads=slab_heads,
        slab_dim=slab_dim,
        parts=parts,
        kept=ceil_div(accumulators, shares),
        shares=shares,
        hold=tile.hold and width_in * itemsize <= WIDEST_HELD,
    )
