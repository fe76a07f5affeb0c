# mypy: ignore-errors
"""The kernels of the window sum. `w` is a `triton.Form`.

A program takes `w.lines` tokens, and up to `w.lanes` channels from each half of one head, since RoPE pairs those. Parts
that are not turned are cut the same way. All tensors are contiguous (batch, tokens, channels).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

_VARYING = ["batch", "tokens", "first", "count", "size0", "size1", "size2"]


@triton.jit
def _channels(parts: tl.tuple, widths: tl.tuple, block: tensor, w: constexpr) -> tuple:
    """The block's part, with its width and first channel; both halves' channels in it; which are real; which turn."""
    head, lane = block // w.splits, block % w.splits * w.lanes + tl.arange(0, w.lanes)[None, :]
    part, width, start, index = parts[0], widths[0], 0, tl.full((), 0, tl.int32)
    for i in tl.static_range(1, len(parts)):
        heads = (widths[i - 1] + w.head - 1) // w.head
        later = (index == i - 1) & (head >= heads)
        head, start, index = tl.where(later, head - heads, head), tl.where(later, start + width, start), index + later
        part, width = tl.where(later, parts[i], part), tl.where(later, widths[i], width)
    low = head * w.head + lane
    high, paired = low + w.head // 2, lane < w.head // 2
    if w.head % 2:  # the last channel has no partner
        low = tl.where(paired, low, high)
    real = (lane < (w.head + 1) // 2) & (low < width), paired & (high < width)
    return part, width, start, (low, high), real, lane, paired & (index < 2)


@triton.jit
def _neighbour(token: tensor, tap: tensor, sign: constexpr, sizes: tl.tuple, w: constexpr) -> tuple:
    """How many tokens on, `sign` times this tap's offset lies, and for which tokens that is on the grid."""
    place, tap = token - w.class_token, tap + w.skipped
    inside, step, stride = place >= 0, 0, 1
    if w.rank > 2:
        step = sign * (tap % w.taps2 - w.ahead2)
        inside = inside & (place % sizes[2] + step >= 0) & (place % sizes[2] + step < sizes[2])
        place, tap, stride = place // sizes[2], tap // w.taps2, sizes[2]
    if w.rank > 1:
        offset = sign * (tap % w.taps1 - w.ahead1)
        inside = inside & (place % sizes[1] + offset >= 0) & (place % sizes[1] + offset < sizes[1])
        place, tap, step, stride = place // sizes[1], tap // w.taps1, step + offset * stride, stride * sizes[1]
    offset = sign * (tap - w.ahead0)
    return step + offset * stride, inside & (place + offset >= 0) & (place + offset < sizes[0])


@triton.jit
def _in_document(own: tensor, step: tensor, inside: tensor) -> tensor:
    """Of the tokens that are `inside`, those whose document goes on `step` tokens further."""
    return inside & (tl.load(own + step, inside, 0) == tl.load(own, inside, 0))


@triton.jit
def _load(line: tensor, live: tensor, channels: tl.tuple, real: tl.tuple) -> tuple:
    """Both halves, in float32."""
    low, high = tl.load(line + channels[0], live & real[0], 0), tl.load(line + channels[1], live & real[1], 0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _store(line: tensor, low: tensor, high: tensor, live: tensor, channels: tl.tuple, real: tl.tuple) -> None:
    tl.store(line + channels[0], low, live & real[0])
    tl.store(line + channels[1], high, live & real[1])


@triton.jit
def _turn(
    low: tensor, high: tensor, turns: tensor, row: tensor, lane: tensor, turned: tensor, sign: constexpr, w: constexpr
) -> tuple:
    """`turns` is (outputs, 2, head // 2): cosines and sines."""
    at = turns + row.to(tl.int64) * (w.head // 2 * 2) + lane
    cos, sin = tl.load(at, turned, 1), sign * tl.load(at + w.head // 2, turned, 0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit(do_not_specialize=_VARYING)
def window_sums(
    x: tensor,
    weight: tensor,
    turns: tensor,
    documents: tensor,
    base: tensor,
    gate: tensor,
    parts: tl.tuple,
    widths: tl.tuple,
    batch: tensor,
    tokens: tensor,
    first: tensor,
    count: tensor,
    size0: tensor,
    size1: tensor,
    size2: tensor,
    w: constexpr,
) -> None:
    """Fills `parts` with `x + sums`, turned; or, with a gate, `base + gate ⊙ sums`. `x` alone is never None."""
    part, width, start, channels, real, lane, turned = _channels(parts, widths, tl.program_id(0) % w.blocks, w)
    line = tl.program_id(0) // w.blocks * w.lines + tl.arange(0, w.lines)[:, None]
    live, token = line < batch * count, first + line % count
    own = x + ((line // count).to(tl.int64) * tokens + token) * w.channels + start
    if gate is None:
        low, high = _load(own, live, channels, real)
    else:
        low, high = tl.full((w.lines, w.lanes), 0, tl.float32), tl.full((w.lines, w.lanes), 0, tl.float32)
    if weight is not None:
        for tap in tl.range(w.taps, loop_unroll_factor=w.unroll):
            step, inside = _neighbour(token, tap, -1, (size0, size1, size2), w)
            if documents is not None:
                inside = _in_document(documents + line // count * tokens + token, step, live & inside)
            near = _load(own + step.to(tl.int64) * w.channels, live & inside, channels, real)
            factors = _load(weight + tap * w.channels + start, True, channels, real)
            low, high = low + near[0] * factors[0], high + near[1] * factors[1]
    at = line.to(tl.int64) * width
    if turns is not None:
        low, high = _turn(low, high, turns, token - first, lane, live & turned, 1, w)
    if gate is not None:
        factors = _load(gate + at, live, channels, real)
        low, high = low * factors[0], high * factors[1]
    if base is not None:
        terms = _load(base + at, live, channels, real)
        low, high = low + terms[0], high + terms[1]
    _store(part + at, low, high, live, channels, real)


@triton.jit
def _upstream(
    where: tl.tuple, turns: tensor, gate: tensor, sample: tensor, row: tensor, live: tensor, count: tensor, w: constexpr
) -> tuple:
    """The gradient of the sums at output `row`: that of the result, turned back or gated."""
    part, width, _, channels, real, lane, turned = where
    live, at = live & (row >= 0) & (row < count), (sample * count + row).to(tl.int64) * width
    low, high = _load(part + at, live, channels, real)
    if turns is not None:
        low, high = _turn(low, high, turns, row, lane, live & turned, -1, w)
    if gate is not None:
        factors = _load(gate + at, live, channels, real)
        low, high = low * factors[0], high * factors[1]
    return low, high


@triton.jit(do_not_specialize=_VARYING)
def window_gradients(
    x: tensor,
    weight: tensor,
    turns: tensor,
    documents: tensor,
    gate: tensor,
    x_grad: tensor,
    weight_grads: tensor,
    parts: tl.tuple,
    widths: tl.tuple,
    batch: tensor,
    tokens: tensor,
    first: tensor,
    count: tensor,
    size0: tensor,
    size1: tensor,
    size2: tensor,
    w: constexpr,
) -> None:
    """From the gradients of `parts`. `weight_grads` is (tiles, taps, channels), to be summed over the tiles.

    Both gradients need the upstream one at `token + offset`, so one pass over the taps serves both.
    """
    where = _channels(parts, widths, tl.program_id(0) % w.blocks, w)
    start, channels, real = where[2], where[3], where[4]
    tile = tl.program_id(0) // w.blocks
    line = tile * w.lines + tl.arange(0, w.lines)[:, None]
    live, sample, token = line < batch * tokens, line // tokens, line % tokens
    at = line.to(tl.int64) * w.channels + start
    if gate is None:
        low, high = _upstream(where, turns, gate, sample, token - first, live, count, w)
    else:
        low, high = tl.full((w.lines, w.lanes), 0, tl.float32), tl.full((w.lines, w.lanes), 0, tl.float32)
    if weight is not None:
        own = _load(x + at, live, channels, real)
        for tap in tl.range(w.taps, loop_unroll_factor=w.unroll):
            step, inside = _neighbour(token, tap, 1, (size0, size1, size2), w)
            if documents is not None:
                inside = _in_document(documents + line, step, live & inside)
            near = _upstream(where, turns, gate, sample, token + step - first, live & inside, count, w)
            factors = _load(weight + tap * w.channels + start, True, channels, real)
            low, high = low + near[0] * factors[0], high + near[1] * factors[1]
            sums = tl.sum(own[0] * near[0], 0)[None, :], tl.sum(own[1] * near[1], 0)[None, :]
            slot = weight_grads + (tile.to(tl.int64) * w.taps + tap) * w.channels + start
            _store(slot, sums[0], sums[1], True, channels, real)
    _store(x_grad + at, low, high, live, channels, real)
