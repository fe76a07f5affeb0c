"""What every token mixer has in common: what it declares, and the checks of a call."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry, Region, as_grid
from translution.geometry.documents import numbered
from translution.layers.core.cache import Cache

Grid = int | Sequence[int]

# What a mixer may support, and how a refusal words it.
ABILITIES = {
    "causal": "be causal",
    "class_token": "take a class token",
    "padding": "take a mask",
    "left_padding": "take prompts that are padded on the left",
    "pairs": "take a mask of pairs",
    "smaller": "take a smaller grid than it was built for",
    "larger": "take a larger grid than it was built for",
}


class Layout(NamedTuple):
    """The block that a mixer's paper puts it in."""

    norm: str = "pre"  # LayerNorm before each branch, "post" for after each sum, or "affine" for no statistics
    mlp: str = "after"  # "before" the mixer, or "none"
    normalised: bool = True  # whether the block normalises the mixer's input
    residual: bool = True  # whether the block adds that input to the mixer's output
    scale: float | None = None  # the first value of a learned factor for each channel of both branches
    eps: float = 1e-5
    gelu: str = "none"  # the MLP's approximation


class Mixer(nn.Module):
    """Maps (batch, tokens, dim) to the same shape, for tokens that lie row-major on a grid."""

    supports: Collection[str] = ()  # keys of ABILITIES
    wants_positions = False  # whether a model should add absolute positions to its input
    wants_class_token = True  # whether a ViT should classify from one, and not from the mean of the tokens
    takes_documents = False  # whether a call may give `documents=`
    layout = Layout()

    def __init__(self, dim: int, heads: int, geometry: Geometry, head_dim: int | None, dropout: float) -> None:
        super().__init__()
        self.dim, self.heads, self.geometry = checks.integer("dim", dim), checks.integer("heads", heads), geometry
        self.head_dim, self.dropout = head_width(self.dim, self.heads, head_dim), checks.probability("dropout", dropout)

    @property
    def any_length(self) -> bool:
        """Whether inputs may be larger than the grid that the mixer was built for."""
        return "larger" in self.supports

    def why_not(self, ability: str) -> str:
        """The reason that an ability is not in `supports`."""
        return f"it does not list {ability!r} in `supports`"

    def require(self, ability: str, given: str = "") -> None:
        if ability not in self.supports:
            raise ValueError(f"{type(self).__name__} cannot {ABILITIES[ability]}{given}: {self.why_not(ability)}")

    def reset_parameters(self) -> None:
        """Draws the mixer's own parameters, but not those of its submodules."""

    def __prepare_scriptable__(self) -> None:
        raise TypeError(f"TorchScript cannot compile {type(self).__name__}; use torch.export.export or torch.compile")

    def _region(
        self, x: Tensor, grid: Grid | None, cache: Cache | None, queries: tuple[int, int] | None, name: str = "x"
    ) -> Region:
        """Checks a call's input, and says where its queries and keys lie."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            given = x.dtype if isinstance(x, Tensor) else type(x).__name__
            advice = "; torch.fx cannot trace a mixer, but torch.export.export can" * isinstance(x, torch.fx.Proxy)
            raise TypeError(f"{name} must be a floating-point tensor, got {given}{advice}")
        if x.ndim != 3 or x.shape[2] != self.dim:
            raise ValueError(f"{name} must have shape (batch, tokens, {self.dim}), got {tuple(x.shape)}")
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
            raise ValueError(f"{name} must start with the class token, got no tokens")
        if geometry.tokens(sizes) != seen + new:
            raise ValueError(
                f"{name} has {seen + new} tokens, but the grid {sizes}{' with a class token' * geometry.class_token} "
                f"has {geometry.tokens(sizes)}: pass {'source_' * (name != 'x')}grid= to give this input's shape"
            )
        start, stop = (0, new) if queries is None else queries
        if not 0 <= start <= stop <= new:
            raise ValueError(f"queries must be a span within the input's {new} tokens, got {(start, stop)}")
        self._check_size(sizes)
        return Region(sizes, (seen + start, seen + stop), ((0 if cache is None else cache.start, seen + new),))

    def _check_size(self, grid: tuple[int, ...]) -> None:
        if "larger" in self.supports and "smaller" in self.supports:
            return
        for size, axis in zip(grid, self.geometry.axes, strict=True):
            if "larger" not in self.supports and size > axis.size:
                self.require("larger", f", {tuple(grid)} against {self.geometry.grid}")
            if "smaller" not in self.supports and size < axis.size:
                self.require("smaller", f", {tuple(grid)} against {self.geometry.grid}")

    def _slots(self, region: Region, device: torch.device) -> tuple[Tensor, Tensor]:
        """The numbers that a region's queries and keys have in the built grid, each as a vector."""
        queries, keys = region.tokens(device)
        return self.geometry.slot(queries[:, 0], region.grid), self.geometry.slot(keys[0], region.grid)

    def _number_documents(self, x: Tensor, ids: Tensor | None, cache: Cache | None) -> Tensor | None:
        """Checks a call's `documents`, and gives each document its own number."""
        if ids is None:
            return None
        if not self.takes_documents:
            raise ValueError(f"{type(self).__name__} cannot keep packed documents apart: give each a row of the batch")
        if len(self.geometry.axes) > 1 or self.geometry.class_token:
            raise ValueError("documents need a layer on a 1-D grid, with no class token")
        if cache is not None:
            raise ValueError("documents cannot go with a cache: decode each in its own row of the batch")
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            given = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise TypeError(f"documents must be a tensor of integers, with an id for each token, got {given}")
        if ids.shape != x.shape[:2]:
            raise ValueError(f"documents must have shape {tuple(x.shape[:2])}, got {tuple(ids.shape)}")
        if ids.device != x.device:
            raise ValueError(f"documents must be on x's device, {x.device}, got {ids.device}")
        return numbered(ids)

    def _zero_padding(self, x: Tensor, mask: Tensor | None, tokens: int) -> Tensor:
        """Checks a mask over `tokens`, which end with those of `x`, and zeroes the inputs that take no part."""
        if mask is None:
            return x
        check_mask("mask", mask, x, tokens, tokens)
        present = mask if mask.ndim == 2 else mask.any(1) | mask.any(2)
        return x.where(present[:, tokens - x.shape[1] :, None], 0)


def is_watched(module: nn.Module) -> bool:
    """Whether someone could tell that a kernel did its work: it has a hook, or a `forward` was put on it."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(hooked or nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def token_span(x: Tensor, start: int, stop: int) -> Tensor:
    """Along the last axis but one. It is a copy, as a slice's strides tie an export from one example to that batch."""
    return x[..., start:stop, :].clone(memory_format=torch.contiguous_format)


def head_width(dim: int, heads: int, head_dim: int | None) -> int:
    if head_dim is None and heads > dim:
        raise ValueError(f"heads must be at most dim={dim} unless head_dim is given, got {heads}")
    return dim // heads if head_dim is None else checks.integer("head_dim", head_dim)


def check_mask(name: str, mask: Tensor, x: Tensor, queries: int, keys: int) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a torch.bool tensor, True for what takes part, got {given}")
    if mask.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {mask.device}")
    padding, pairs = (x.shape[0], keys), (x.shape[0], queries, keys)
    if mask.ndim not in (2, 3) or tuple(mask.shape) != (padding if mask.ndim == 2 else pairs):
        raise ValueError(
            f"{name} must have shape {padding} for padding or {pairs} for pairs, any class token included, "
            f"got {tuple(mask.shape)}"
        )
