# mypy: ignore-errors
# ruff: noqa: RUF005 - Triton builds tuples by adding them
"""The kernels in which a program keeps the sums of a few tokens, and streams their partners and matrices past them.

Both write (slots, group_size, batch, width). `group_size` is `b.group`, or less if there are fewer tokens.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from translution.ops.pairs.triton import fragments as f

_VARYING = ["own_stride", "partner_stride", "group_size"]  # from one decoding step to the next


@triton.jit(do_not_specialize=_VARYING)
def weighted_sums(
    out: tensor,
    weights: tensor,
    x: tensor,
    table: tensor,
    spans: tensor,
    rows: tensor,
    partners: tensor,
    own_stride: tensor,
    partner_stride: tensor,
    group_size: tensor,
    batch: tensor,
    b: constexpr,
) -> None:
    """`Σ weight × (partner's x · table[row])`: the values."""
    program, sweeps = tl.program_id(0), (batch + b.samples - 1) // b.samples
    owner, start, stop, slot = f.segment(spans, program // b.shares // sweeps)
    member, lane = f.tile_lines(b)
    first_slab, sample = program % b.shares * b.kept, program // b.shares % sweeps * b.samples + lane
    own_pairs = (owner * b.group + member) * own_stride
    totals = f.accumulators(b.lines, b.slab, b)
    # One loop over steps and chunks, so that the pipeline does not drain between steps.
    for turn in tl.range((stop - start) * b.chunks, num_stages=b.stages):
        step, chunk = (start + turn // b.chunks).to(tl.int64), turn % b.chunks
        row = tl.load(rows + step).to(tl.int64)
        partner = tl.load(partners + step * b.group + member).to(tl.int64)
        live = (partner >= 0) & (sample < batch)
        inputs = f.load_chunk(x, partner * batch + sample, live, chunk, b)
        updated = ()
        for i in tl.static_range(constexpr(b.kept)):
            columns, real = f.slab_columns(first_slab + i, b)
            weight = f.load_weights(
                weights, own_pairs + partner * partner_stride, sample, live, first_slab + i, batch, b
            )
            vectors = f.dot(inputs, f.load_block(table, row, chunk, columns, real, b), None, b)
            updated = updated + (totals[i] + weight * vectors,)
        totals = updated
    lines = out + ((slot * group_size + member) * batch + sample)[:, None] * b.width_out
    stored = ((member < group_size) & (sample < batch))[:, None]
    for i in tl.static_range(constexpr(b.kept)):
        columns, real = f.slab_columns(first_slab + i, b)
        tl.store(lines + columns[None, :], totals[i], stored & real[None, :])


@triton.jit(do_not_specialize=_VARYING)
def input_gradient(
    out: tensor,
    weights: tensor,
    table: tensor,
    partner_x: tensor,
    partner_table: tensor,
    spans: tensor,
    rows: tensor,
    partners: tensor,
    own_stride: tensor,
    partner_stride: tensor,
    group_size: tensor,
    batch: tensor,
    b: constexpr,
) -> None:
    """`Σ (weight × partner's vector) · table[row]ᵀ`."""
    program, sweeps = tl.program_id(0), (batch + b.samples - 1) // b.samples
    owner, start, stop, slot = f.segment(spans, program // b.shares // sweeps)
    member, lane = f.tile_lines(b)
    first_chunk, sample = program % b.shares * b.kept, program // b.shares % sweeps * b.samples + lane
    own_pairs = (owner * b.group + member) * own_stride
    totals = f.accumulators(b.lines, b.chunk, b)
    for turn in tl.range((stop - start) * b.slabs, num_stages=b.stages):
        step, slab = (start + turn // b.slabs).to(tl.int64), turn % b.slabs
        row = tl.load(rows + step).to(tl.int64)
        partner = tl.load(partners + step * b.group + member).to(tl.int64)
        live = (partner >= 0) & (sample < batch)
        columns, real = f.slab_columns(slab, b)
        held = ()
        if b.hold and partner_table is not None:
            held = f.hold_slab(partner_table, row, columns, real, b)
        weight = f.load_weights(weights, own_pairs + partner * partner_stride, sample, live, slab, batch, b)
        line = partner * batch + sample
        vectors = f.pair_vectors(partner_x, line, live, partner_table, row, held, columns, real, False, b)
        # Loaded vectors go straight from shared memory to the tensor cores, if the weight can wait for the product.
        weigh_after: constexpr = partner_table is None and b.slab_heads == 1
        operand = (vectors if weigh_after else vectors * weight).to(table.dtype.element_ty)
        updated = ()
        for i in tl.static_range(constexpr(b.kept)):
            block = tl.trans(f.load_block(table, row, first_chunk + i, columns, real, b))
            if weigh_after:
                updated = updated + (totals[i] + weight * f.dot(operand, block, None, b),)
            else:
                updated = updated + (f.dot(operand, block, totals[i], b),)
        totals = updated
    lines = out + ((slot * group_size + member) * batch + sample)[:, None] * b.width_in
    stored = ((member < group_size) & (sample < batch))[:, None]
    for i in tl.static_range(constexpr(b.kept)):
        within = (first_chunk + i) * b.chunk + tl.arange(0, b.chunk)[None, :]
        tl.store(lines + within, totals[i], stored & (within < b.width_in))
