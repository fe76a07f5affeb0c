"""Lays out the tensors of one call, and launches each kernel on its schedule."""

from collections.abc import Callable
from subprocess import CalledProcessError
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import JITFunction

from translution.ops.kernel import KernelError
from translution.ops.pairs.definition import KEYS, QUERIES, TQ, WEIGHTS, XK, XQ, Form
from translution.ops.pairs.triton import by_row, by_token, copies, schedule, tuning
from translution.ops.pairs.triton.schedule import Segments
from translution.ops.pairs.triton.tiles import Blocks, Tile, Widths, ceil_div, cut, power_of_two
from translution.ops.pairs.upload import pair_tokens

INTERPRETED = not isinstance(by_row.pair_dots, JITFunction)

# Work is cut for about this many warps: six waves of 8-warp programs on an H100's 132 multiprocessors.
WARPS = 6144
_NEEDS_COMPILER = " (Triton needs a C compiler and Python.h at run time: on Debian, install gcc and python3-dev)"


class Side(NamedTuple):
    """The queries or the keys, as the kernels read them."""

    which: int  # QUERIES or KEYS
    x: Any  # (tokens, batch, width), or None if only its gradient is taken
    table: Tensor | None  # the rows in use, in x's dtype


def launch(kernel: Any, programs: int, *arguments: Any, **options: int) -> None:
    """Launches along the grid's first axis, the only one that CUDA lets past 65,535."""
    try:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **options)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Triton's stages, ptxas and the C compiler have no error type in common
        root: BaseException = error
        while root.__cause__ is not None:  # the outer errors of a compile only quote the calling lines
            root = root.__cause__
        cause = (str(root).strip() or type(root).__name__).splitlines()[-1]
        if "out of memory" in cause:  # in the driver. It may pass, so it must not rule the kernel out.
            raise torch.OutOfMemoryError(f"Triton could not load or launch {kernel.__name__}: {cause}") from error
        hint = _NEEDS_COMPILER if isinstance(root, CalledProcessError) or "C compiler" in cause else ""
        raise KernelError(f"Triton could not build or launch {kernel.__name__}: {cause}{hint}") from error


class Call:
    def __init__(self, form: Form) -> None:
        self.form, plan, like, table, heads = form, form.plan, form.operands[XK], form.table, form.heads
        self.plan, self.batch, self.heads, self.dtype, self.device = plan, len(like), heads, like.dtype, like.device
        # This setting follows `torch.set_float32_matmul_precision`, whose getter raises once both have been used.
        tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.widths = Widths(table.shape[1], table.shape[2], heads, like.element_size(), "tf32" if tf32 else "ieee")
        self.rows, self.key_count = schedule.used_rows(plan), plan.region.shape[1]

    def gradients(self) -> list[Any]:
        operands, wanted = self.form.operands, self.form.wanted
        sides, grads = (self.side(QUERIES), self.side(KEYS)), dict.fromkeys(range(5))
        weights: Any = None if operands[WEIGHTS] is None else self.by_pair(operands[WEIGHTS])
        if WEIGHTS in wanted:
            grads[WEIGHTS] = self.pair_dots(*sides)
        for own, partner in (sides, sides[::-1]):
            if XQ + own.which in wanted:
                grads[XQ + own.which] = self.input_gradient(weights, own, partner)
            if TQ + own.which in wanted:
                grads[TQ + own.which] = self.table_gradient(weights, own, partner, operands[TQ + own.which])
        return [*grads.values()]

    def side(self, which: int) -> Side:
        """Under autocast the cast rows last for this call only. They halve what every program loads."""
        x, table = self.form.operands[XQ + which :: 2]
        x = None if x is None else x.transpose(0, 1).contiguous()
        return Side(which, x, None if table is None else table[self.rows].to(self.dtype))

    def by_pair(self, weights: Tensor) -> Tensor:
        """(batch, heads, queries, keys) as (pairs, heads, batch)."""
        # A wide tile loads at most one weight per thread, and only loads of 4 bytes or more can be prefetched.
        dtype = self.dtype if self.widths.kind == "narrow" else torch.float32
        out = weights.new_empty(weights.shape[2] * weights.shape[3], self.heads, self.batch, dtype=dtype)
        self._transpose(out, weights, len(out), to_pairs=True)
        return out

    def pair_dots(self, queries: Side, keys: Side) -> Tensor:
        """(batch, heads, queries, keys)"""
        count, tokens = len(queries.x) * len(keys.x), pair_tokens(self.plan, self.device)
        new = torch.empty if self.plan.pair_count == count else torch.zeros

        def attempt(tile: Tile, b: Blocks) -> Tensor:
            segments = schedule.by_row(self.plan, self.device, WARPS // tile.warps // b.slabs, 4 * b.group)
            dtype = self.dtype if b.parts == 1 else torch.float32
            dots = new(count, self.heads, b.parts, self.batch, dtype=dtype, device=self.device)
            arguments = dots, queries.x, keys.x, queries.table, keys.table, segments.spans, *tokens
            self._launch(by_row.pair_dots, len(segments.spans) * b.slabs, tile, b, *arguments, self.key_count)
            return dots if b.parts == 1 else dots.sum(2)

        dots = self._tuned("pair_dots", (queries.table, keys.table), attempt)
        out = queries.x.new_empty(self.batch, self.heads, *self.plan.region.shape)
        self._transpose(out, dots, count, to_pairs=False)
        return out

    def weighted_sums(self, weights: Tensor, partner: Side) -> Tensor:
        """For each token of the other side, the weighted sum of its partners' vectors: (batch, tokens, out)."""
        operands = weights, partner.x, partner.table
        return self._token_sums("weighted_sums", 1 - partner.which, self.widths.width_out, operands, ())

    def input_gradient(self, weights: Tensor, own: Side, partner: Side) -> Tensor:
        """(batch, tokens, width), where each of `own`'s vectors has the gradient `weight × partner's vector`."""
        if own.table is None:
            return self.weighted_sums(weights, partner)
        operands = weights, own.table, partner.x, partner.table
        return self._token_sums("input_gradient", own.which, self.widths.width_in, operands, (partner.table,))

    def table_gradient(self, weights: Tensor, own: Side, partner: Side, table: Tensor) -> Tensor:
        """As `input_gradient`, for the whole table and in its dtype."""
        tokens = pair_tokens(self.plan, self.device)

        def attempt(tile: Tile, b: Blocks) -> Tensor:
            each = b.slabs * b.shares
            # A wide row's partial sums are as large as its gradient, so rows are cut only where there are few.
            wanted = WARPS // tile.warps // each // (1 if each == 1 else 4)
            segments = schedule.by_row(self.plan, self.device, wanted, 4 * b.group)
            arguments = weights, own.x, partner.x, partner.table, segments.spans
            indices = tokens[own.which], tokens[partner.which], *self._strides(own.which)
            grad = torch.empty_like(table) if self.rows == slice(0, len(table)) else torch.zeros_like(table)
            programs = len(segments.spans) * each
            _add_up(
                grad[self.rows],
                segments,
                lambda out: self._launch(by_row.table_gradient, programs, tile, b, out, *arguments, *indices),
            )
            return grad

        return self._tuned("table_gradient", (partner.table,), attempt)

    def _token_sums(
        self, kernel: str, side: int, width: int, operands: tuple[Any, ...], optional: tuple[Tensor | None, ...]
    ) -> Tensor:
        tokens = self.plan.region.shape[side]

        def attempt(tile: Tile, b: Blocks) -> Tensor:
            each, size = b.shares * ceil_div(self.batch, b.samples), min(b.group, tokens)
            steps, segments = schedule.by_token(self.plan, side, b.group, self.device, WARPS // tile.warps // each)
            arguments = *operands, segments.spans, steps.rows, steps.partners, *self._strides(side), size
            sums = torch.empty(len(steps.counts), size, self.batch, width, dtype=self.dtype, device=self.device)
            function, programs = getattr(by_token, kernel), len(segments.spans) * each
            _add_up(sums, segments, lambda out: self._launch(function, programs, tile, b, out, *arguments))
            return sums

        sums = self._tuned(kernel, optional, attempt).flatten(0, 1)[:tokens]
        return sums.transpose(0, 1).clone(memory_format=torch.contiguous_format)

    def _strides(self, side: int) -> tuple[int, int]:
        """How far a token of this side, and its partner, move the number of their pair."""
        return (self.key_count, 1) if side == QUERIES else (1, self.key_count)

    def _tuned(
        self, kernel: str, optional: tuple[Tensor | None, ...], attempt: Callable[[Tile, Blocks], Tensor]
    ) -> Tensor:
        tables, one_query = tuple(table is not None for table in optional), self.plan.region.shape[0] == 1
        job = tuning.Job(kernel, tables, self.widths, self.dtype, self.device, power_of_two(self.batch), one_query)
        lines = self.plan.pair_count * self.batch
        return tuning.run(job, lines, lambda tile: attempt(tile, cut(kernel, tile, self.widths, self.batch)))

    def _launch(self, kernel: Any, programs: int, tile: Tile, b: Blocks, *arguments: Any) -> None:
        launch(kernel, programs, *arguments, self.batch, b, num_warps=tile.warps, num_stages=tile.stages)

    def _transpose(self, out: Tensor, source: Tensor, pairs: int, to_pairs: bool) -> None:
        samples = min(power_of_two(self.batch), 64)
        programs = ceil_div(self.batch, samples) * self.heads * ceil_div(pairs * samples, 2048)
        launch(copies.transpose_pairs, programs, out, source, pairs, self.heads, self.batch, to_pairs, samples)


def _add_up(out: Tensor, segments: Segments, fill: Callable[[Tensor], None]) -> None:
    """Leaves each owner's sum in `out`, given a launch that fills each segment's slot."""
    if segments.bounds is None:
        fill(out.zero_() if segments.gaps else out)
        return
    size = out.numel() // len(out)
    partial = out.new_empty(len(segments.spans), size, dtype=torch.float32)
    fill(partial)
    launch(copies.add_segments, len(out) * ceil_div(size, 1024), out, partial, segments.bounds, size, 1024)
