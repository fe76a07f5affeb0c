"""A converted Hugging Face attention layer. It runs the host's own `forward`, whatever the family.

α's branch takes the place of the attention function there, through transformers' attention interface. The depthwise
branch adds to the result.
"""

import inspect
import warnings
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AttentionInterface

from translution.interop import masks
from translution.interop.caches import Rider, newest_last, own_cache, remember
from translution.interop.depthwise_branch import DepthwiseBranch
from translution.interop.host import Converted
from translution.ops.window.definition import Sees

_GRID = "translution_grid"


def implementation_refusal(name: str) -> str:
    """The others give their layers no tensor mask, or pack the batch into one row."""
    if name in ("sdpa", "eager"):
        return ""
    return (
        f"α's branch needs attn_implementation 'sdpa' or 'eager', got {name!r}: "
        "call model.set_attn_implementation('sdpa'), or take the depthwise branch"
    )


def pass_grid(patch: tuple[int, ...], _: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A hook on a ViT, which hands its keywords down to every attention layer, and replays them when it recomputes."""
    pixels = args[0] if args else keywords.get("pixel_values")
    if pixels is None:
        return None
    grid = tuple([size // step for size, step in zip(pixels.shape[-2:], patch, strict=True)])
    return args, {**keywords, _GRID: grid}


class _Layer(Converted):
    plain: ClassVar[Any]
    arguments: ClassVar[tuple[str, ...]]  # of the host's `forward`

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        keywords = {**dict(zip(self.arguments, args, strict=False)), **keywords}
        x, grid = keywords["hidden_states"], keywords.pop(_GRID, None)
        if self.link.is_off():
            return self.plain.forward(self, **keywords)
        x, grid, store = self.link.admit(x), self.grid_of(x, grid), own_cache(keywords.pop("cache", None))
        causal = self.is_causal if keywords.get("is_causal") is None else keywords["is_causal"]
        if self.translution.geometry.causal and not causal and not torch.compiler.is_compiling():
            warnings.warn(
                "this model was converted as causal, so its branches have no weights for later tokens; "
                "set config.is_causal = False before convert",
                stacklevel=2,
            )
        if isinstance(self.translution, DepthwiseBranch):
            return self._add_branch(x, grid, store, causal, keywords)
        if refusal := implementation_refusal(name := self.config._attn_implementation):
            raise ValueError(refusal)
        config = _Overlay(self.config, _attn_implementation="translution")
        return self.plain.forward(_Overlay(self, config=config, call=(x, grid, store, causal, name)), **keywords)

    def _add_branch(self: Any, x: Tensor, grid: Any, store: Any, causal: bool, keywords: dict[str, Any]) -> Any:
        branch = self.translution
        values, gates = branch.project(x)
        rider = None if store is None else Rider(store, values, branch.stencil.behind[0])
        mixed, *rest = self.plain.forward(self, **keywords, **({} if rider is None else {"cache": rider}))
        sees = self._sees(x, keywords, causal and not branch.geometry.causal, rider)
        return mixed + branch(values if rider is None else rider.columns, gates, grid=grid, sees=sees), *rest

    def _sees(self: Any, x: Tensor, keywords: dict[str, Any], causal: bool, rider: Rider | None) -> Sees | None:
        mask = keywords.get("attention_mask")
        if (
            self.config._attn_implementation in ("sdpa", "eager", "flex_attention")
            or len(getattr(mask, "shape", ())) > 2
        ):
            return partial(masks.by_pairs, mask, rider) if mask is not None else masks.in_order if causal else None
        if mask is not None:
            return partial(masks.by_padding, mask, causal)
        if (documents := masks.packed_documents(keywords, x)) is not None:
            return partial(masks.by_documents, documents, causal)
        return masks.in_order if causal else None

    def __reduce_ex__(self, _: Any) -> Any:
        """Its class has no name to be imported by."""
        return _blank, (self.plain,), self.__getstate__()


@cache
def converted_class(plain: type) -> type[Converted]:
    arguments = tuple(inspect.signature(plain.forward).parameters)[1:]  # type: ignore[attr-defined]
    return type(f"Converted{plain.__name__}", (_Layer, plain), {"plain": plain, "arguments": arguments})


def _blank(plain: type) -> Converted:
    return object.__new__(converted_class(plain))


class _Overlay:
    """An object with some attributes replaced for one call. The object does not change, so threads can share it."""

    def __init__(self, under: Any, **replaced: Any) -> None:
        self.under = under
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.under, name)


def _attend(
    overlay: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, scaling: float, dropout: float, **_: Any
) -> tuple[Tensor, Tensor | None]:
    layer, (x, grid, store, causal, implementation) = overlay.under, overlay.call
    order = newest_last(layer, store, x.shape[1], mask)
    mixed, weights = layer.translution(
        *(x, q, k, v),
        scale=scaling,
        mask=mask if mask is None or order is None else mask[..., order],
        causal=causal,
        dropout_p=dropout,
        grid=grid,
        remember=None if store is None else partial(remember, store, layer.layer_idx, order),
        need_weights=implementation == "eager",  # as in the host, only eager returns them
    )
    weights = weights if weights is None or order is None else weights[..., order.argsort()]
    return mixed.unflatten(2, (q.shape[1], -1)), weights


AttentionInterface.register("translution", _attend)
