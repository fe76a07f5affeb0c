"""What every token mixer has in common: its options, and the checks of a call."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry, Window, as_grid
from translution.mixers.cache import Cache

Grid = int | Sequence[int]


class Mixer(nn.Module):
    """Maps (batch, tokens, dim) to the same shape, for tokens that lie row-major on a grid."""

    wants_positions = False  # whether a model should add absolute positions to its input

    def __init__(self, dim: int, geometry: Geometry) -> None:
        super().__init__()
        self.dim = checks.whole("dim", dim)
        self.geometry = geometry

    @property
    def any_length(self) -> bool:
        """Whether inputs may be larger than the grid that the mixer was built for."""
        return all(axis.any_length for axis in self.geometry.axes)

    def reset_parameters(self) -> None:
        """Draws the mixer's own parameters, but not those of its submodules."""

    def _window(self, x: Tensor, grid: Grid | None, cache: Cache | None, queries: tuple[int, int] | None) -> Window:
        """Checks a call's input, and says where its queries and keys lie."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            given = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"x must be a floating-point tensor, got {given}")
        if x.ndim != 3 or x.shape[2] != self.dim:
            raise ValueError(f"x must have shape (batch, tokens, {self.dim}), got {tuple(x.shape)}")
        geometry, seen, new = self.geometry, 0 if cache is None else cache.seen, x.shape[1]
        if cache is not None and not (geometry.causal and len(geometry.axes) == 1):
            raise ValueError(f"a cache needs a causal layer on a 1-D grid, got {geometry.causal=} on {geometry.grid}")
        if grid is not None:
            sizes = as_grid(grid)
        else:
            sizes = (seen + new - int(geometry.class_token),) if len(geometry.axes) == 1 else geometry.grid
        if len(sizes) != len(geometry.axes):
            raise ValueError(f"grid must have {len(geometry.axes)} axes like the built {geometry.grid}, got {sizes}")
        if sizes[0] < 0:
            raise ValueError("x must start with the class token, got no tokens")
        if geometry.tokens(sizes) != seen + new:
            raise ValueError(
                f"x has {seen + new} tokens, but the grid {sizes}{' with a class token' * geometry.class_token} has "
                f"{geometry.tokens(sizes)}: pass grid= to give this input's shape"
            )
        start, stop = (0, new) if queries is None else queries
        if not 0 <= start <= stop <= new:
            raise ValueError(f"queries must be a span within the input's {new} tokens, got {(start, stop)}")
        return Window(sizes, (seen + start, seen + stop), ((0 if cache is None else cache.start, seen + new),))

    def _zero_padding(self, x: Tensor, mask: Tensor | None, tokens: int) -> Tensor:
        """Checks a mask over `tokens`, which end with those of `x`, and zeroes the inputs that take no part."""
        if mask is None:
            return x
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise TypeError(f"mask must be a torch.bool tensor, True for what takes part, got {given}")
        if mask.device != x.device:
            raise ValueError(f"mask must be on x's device, {x.device}, got {mask.device}")
        padding = x.shape[0], tokens
        if mask.ndim not in (2, 3) or tuple(mask.shape) != (padding if mask.ndim == 2 else (*padding, tokens)):
            raise ValueError(
                f"mask must have shape {padding} for padding or {(*padding, tokens)} for pairs, any class token "
                f"included, got {tuple(mask.shape)}"
            )
        present = mask if mask.ndim == 2 else mask.any(1) | mask.any(2)
        return x.where(present[:, tokens - x.shape[1] :, None], 0)
