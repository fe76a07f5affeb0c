# mypy: ignore-errors
"""The two kernels that only move memory."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit(do_not_specialize=["pairs"])
def transpose_pairs(
    out: tensor, source: tensor, pairs: tensor, heads: tensor, batch: tensor, to_pairs: constexpr, samples: constexpr
) -> None:
    """Copies (batch, heads, pairs) to (pairs, heads, batch) or back, in blocks of 2,048, coalesced on both sides."""
    program, sweeps = tl.program_id(0).to(tl.int64), (batch + samples - 1) // samples
    sample = program % sweeps * samples + tl.arange(0, samples)[:, None]
    head = program // sweeps % heads
    pair = program // sweeps // heads * (2048 // samples) + tl.arange(0, 2048 // samples)[None, :]
    by_sample, by_pair = (sample * heads + head) * pairs + pair, (pair * heads + head) * batch + sample
    inside = (sample < batch) & (pair < pairs)
    if to_pairs:
        tl.store(out + by_pair, tl.load(source + by_sample, inside), inside)
    else:
        tl.store(out + by_sample, tl.load(source + by_pair, inside), inside)


@triton.jit
def add_segments(out: tensor, partial: tensor, bounds: tensor, size: tensor, block: constexpr) -> None:
    """Adds each owner's slots of `partial`, in order. Both tensors have `size` elements for each owner or slot."""
    program, blocks = tl.program_id(0).to(tl.int64), (size - 1) // block + 1
    owner, within = program // blocks, program % blocks * block + tl.arange(0, block)
    first = tl.load(bounds + owner)
    source = partial + first.to(tl.int64) * size + within
    total = tl.full((block,), 0, tl.float32)
    for _ in tl.range(tl.load(bounds + owner + 1) - first, num_stages=4):
        total += tl.load(source, within < size, 0)
        source += size
    tl.store(out + owner * size + within, total, within < size)
