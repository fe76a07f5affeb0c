# mypy: ignore-errors
# ruff: noqa: RUF005 - Triton builds tuples by adding them
"""The kernels in which a program keeps one slab of one table row, and streams that row's pairs past it."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from translution.ops.pairs.triton import fragments as f


@triton.jit(do_not_specialize=["key_count"])
def pair_dots(
    out: tensor,
    xq: tensor,
    xk: tensor,
    tq: tensor,
    tk: tensor,
    spans: tensor,
    queries: tensor,
    keys: tensor,
    key_count: tensor,
    batch: tensor,
    b: constexpr,
) -> None:
    """`(xq · tq[row]) · (xk · tk[row])` for each pair and head: the scores, and the gradient of the weights.

    `out` is (pairs, heads × parts, batch). Either table may be None.
    """
    row, start, stop, _ = f.segment(spans, tl.program_id(0) // b.slabs)
    slab = tl.program_id(0) % b.slabs
    columns, real = f.slab_columns(slab, b)
    held_q = ()
    held_k = ()
    if b.hold and tq is not None:
        held_q = f.hold_slab(tq, row, columns, real, b)
    if b.hold and tk is not None:
        held_k = f.hold_slab(tk, row, columns, real, b)
    member, lane = f.tile_lines(b)
    sweeps = (batch + b.samples - 1) // b.samples
    for step in tl.range((stop - start + b.group - 1) // b.group * sweeps, num_stages=b.stages):
        at = start + step // sweeps * b.group + member
        sample = step % sweeps * b.samples + lane
        live = (at < stop) & (sample < batch)
        query = tl.load(queries + at, at < stop, 0).to(tl.int64)
        key = tl.load(keys + at, at < stop, 0).to(tl.int64)
        q = f.pair_vectors(xq, query * batch + sample, live, tq, row, held_q, columns, real, False, b)
        k = f.pair_vectors(xk, key * batch + sample, live, tk, row, held_k, columns, real, False, b)
        first = out + ((query * key_count + key) * (b.heads * b.parts) + slab * b.slab_heads) * batch + sample
        if b.slab_heads == 1:
            tl.store(first, tl.sum(q * k, 1), live)
        else:
            head = tl.arange(0, b.slab_heads).to(tl.int64)[None, :]
            dots = tl.sum(tl.reshape(q * k, (b.lines, b.slab_heads, b.slab_dim)), 2)
            tl.store(first[:, None] + head * batch, dots, live[:, None] & (slab * b.slab_heads + head < b.heads))


@triton.jit(do_not_specialize=["own_stride", "partner_stride"])
def table_gradient(
    out: tensor,
    weights: tensor,
    x: tensor,
    partner_x: tensor,
    partner_table: tensor,
    spans: tensor,
    owns: tensor,
    partners: tensor,
    own_stride: tensor,
    partner_stride: tensor,
    batch: tensor,
    b: constexpr,
) -> None:
    """`Σ xᵀ · (weight × partner's vector)` over a segment's pairs. `out` is (slots, in, out).

    With a partner's table it works on the transpose, so that the first product feeds the second from registers.
    """
    program = tl.program_id(0)
    row, start, stop, slot = f.segment(spans, program // (b.slabs * b.shares))
    slab, first_chunk = program // b.shares % b.slabs, program % b.shares * b.kept
    columns, real = f.slab_columns(slab, b)
    held = ()
    if b.hold and partner_table is not None:
        held = f.hold_slab(partner_table, row, columns, real, b)
    member, lane = f.tile_lines(b)
    sweeps = (batch + b.samples - 1) // b.samples
    flip: constexpr = partner_table is not None
    totals = f.accumulators(b.slab if flip else b.chunk, b.chunk if flip else b.slab, b)
    for step in tl.range((stop - start + b.group - 1) // b.group * sweeps, num_stages=b.stages):
        at = start + step // sweeps * b.group + member
        sample = step % sweeps * b.samples + lane
        live = (at < stop) & (sample < batch)
        own = tl.load(owns + at, at < stop, 0).to(tl.int64)
        partner = tl.load(partners + at, at < stop, 0).to(tl.int64)
        weight = f.load_weights(weights, own * own_stride + partner * partner_stride, sample, live, slab, batch, b)
        line = partner * batch + sample
        vectors = f.pair_vectors(partner_x, line, live, partner_table, row, held, columns, real, flip, b)
        scaled = (vectors * (tl.trans(weight) if flip else weight)).to(x.dtype.element_ty)
        updated = ()
        for i in tl.static_range(constexpr(b.kept)):
            inputs = f.load_chunk(x, own * batch + sample, live, first_chunk + i, b)
            if flip:
                updated = updated + (f.dot(scaled, inputs, totals[i], b),)
            else:
                updated = updated + (f.dot(tl.trans(inputs), scaled, totals[i], b),)
        totals = updated
    matrix = out + slot * (b.width_in * b.width_out)
    for i in tl.static_range(constexpr(b.kept)):
        within = (first_chunk + i) * b.chunk + tl.arange(0, b.chunk)[:, None]
        total = tl.trans(totals[i]) if flip else totals[i]
        tl.store(matrix + within * b.width_out + columns[None, :], total, (within < b.width_in) & real[None, :])
