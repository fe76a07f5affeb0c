# mypy: ignore-errors
# ruff: noqa: RUF005 - Triton builds tuples by adding them
"""What the kernels share. `b` is a `tiles.Blocks`.

Activations are (tokens, batch, width) and per-pair numbers are (pairs, heads, batch), so a tile's lines are
neighbours in both. Every index is widened to 64 bits before it is multiplied.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def segment(spans: tensor, index: tensor) -> tuple:
    """Its owner, start, stop and slot."""
    span = spans + index.to(tl.int64) * 4
    return tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3).to(tl.int64)


@triton.jit
def tile_lines(b: constexpr) -> tuple:
    """Each line's member of the group, and its sample. A lone member is a scalar, which makes its loads scalar too."""
    line = tl.arange(0, b.lines)
    if b.group == 1:
        return tl.full((), 0, tl.int32), line
    else:
        return line // b.samples, line % b.samples


@triton.jit
def slab_columns(slab: tensor, b: constexpr) -> tuple:
    """A slab's columns among a matrix's outputs, and which of them are not padding."""
    lane = tl.arange(0, b.slab)
    if b.head_dim % b.slab_dim == 0:
        columns = slab * b.slab + lane
        return columns, columns < b.width_out
    else:
        head = slab // b.parts * b.slab_heads + lane // b.slab_dim
        within = slab % b.parts * b.slab_dim + lane % b.slab_dim
        return head * b.head_dim + within, (head < b.heads) & (within < b.head_dim)


@triton.jit
def load_chunk(x: tensor, line: tensor, live: tensor, chunk: tensor, b: constexpr) -> tensor:
    """(lines, chunk) of an input."""
    inputs = chunk * b.chunk + tl.arange(0, b.chunk)
    return tl.load(x + line[:, None] * b.width_in + inputs[None, :], live[:, None] & (inputs < b.width_in)[None, :], 0)


@triton.jit
def load_block(table: tensor, row: tensor, chunk: tensor, columns: tensor, real: tensor, b: constexpr) -> tensor:
    """(chunk, slab) of one row's matrix."""
    inputs = chunk * b.chunk + tl.arange(0, b.chunk)
    matrix = table + row * (b.width_in * b.width_out)
    within = inputs[:, None] * b.width_out + columns[None, :]
    return tl.load(matrix + within, (inputs < b.width_in)[:, None] & real[None, :], 0)


@triton.jit
def hold_slab(table: tensor, row: tensor, columns: tensor, real: tensor, b: constexpr) -> tuple:
    """All blocks of a slab. Three blocks of 64 make a width of 192 with no padding."""
    held = ()
    for chunk in tl.static_range(constexpr(b.chunks)):
        held = held + (load_block(table, row, chunk, columns, real, b),)
    return held


@triton.jit
def to_tf32(x: tensor) -> tensor:
    """Rounds to the nearest. Tensor cores would cut the last 13 bits off, and so shrink every product."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)  # the carry can turn a NaN into zero


@triton.jit
def dot(left: tensor, right: tensor, total: tensor, b: constexpr) -> tensor:
    """`total + left · right`, where `total` may be None."""
    if b.precision == "tf32":
        left, right = to_tf32(left), to_tf32(right)
    return tl.dot(left, right, total, input_precision=b.precision)


@triton.jit
def add_product(total: tensor, x: tensor, block: tensor, flip: constexpr, b: constexpr) -> tensor:
    if flip:
        return dot(tl.trans(block), tl.trans(x), total, b)
    else:
        return dot(x, block, total, b)


@triton.jit
def pair_vectors(
    x: tensor,
    line: tensor,
    live: tensor,
    table: tensor,
    row: tensor,
    held: tl.tuple,
    columns: tensor,
    real: tensor,
    flip: constexpr,
    b: constexpr,
) -> tensor:
    """(lines, slab) of `x · table[row]` in float32, or of `x` as it is if the table is None. `flip` transposes it."""
    if table is None:
        vectors = tl.load(x + line[:, None] * b.width_out + columns[None, :], live[:, None] & real[None, :], 0)
        if flip:
            vectors = tl.trans(vectors)
        return vectors
    else:
        total = tl.full((b.slab, b.lines) if flip else (b.lines, b.slab), 0, tl.float32)
        if b.hold:
            for chunk in tl.static_range(constexpr(b.chunks)):
                total = add_product(total, load_chunk(x, line, live, chunk, b), held[chunk], flip, b)
        else:
            for chunk in range(b.chunks):
                block = load_block(table, row, chunk, columns, real, b)
                total = add_product(total, load_chunk(x, line, live, chunk, b), block, flip, b)
        return total


@triton.jit
def load_weights(
    weights: tensor, pair: tensor, sample: tensor, live: tensor, slab: tensor, batch: tensor, b: constexpr
) -> tensor:
    """Each line's weight for each column's head, ready to broadcast over (lines, slab)."""
    first = slab // b.parts * b.slab_heads
    start = weights + (pair * b.heads + first) * batch + sample
    if b.slab_heads == 1:
        return tl.load(start, live & (first < b.heads), 0).to(tl.float32)[:, None]
    else:
        head = tl.arange(0, b.slab_heads).to(tl.int64)[None, :]
        each = tl.load(start[:, None] + head * batch, live[:, None] & (first + head < b.heads), 0).to(tl.float32)
        return tl.reshape(tl.broadcast_to(each[:, :, None], (b.lines, b.slab_heads, b.slab_dim)), (b.lines, b.slab))


@triton.jit
def accumulators(height: constexpr, width: constexpr, b: constexpr) -> tuple:
    totals = ()
    for _ in tl.static_range(constexpr(b.kept)):
        totals = totals + (tl.full((height, width), 0, tl.float32),)
    return totals
