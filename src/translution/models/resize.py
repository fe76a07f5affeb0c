"""A copy of a model for inputs of another size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from translution.checks import one_of
from translution.geometry import Geometry
from translution.geometry.rules import Axis
from translution.layers.registry import MIXERS
from translution.layers.spec import MixerSpec
from translution.models.build import assemble, build_empty
from translution.models.config import ModelConfig, PyramidConfig, TextConfig, ViTConfig, per_axis
from translution.models.create import cast
from translution.models.memory import check_memory
from translution.models.storage import plain_state, unwrap

MODES = ("interpolate", "extend")


@torch.no_grad()
def resize(
    model: nn.Module,
    *,
    image_size: int | Sequence[int] | None = None,
    context: int | None = None,
    mode: str | None = None,
) -> Any:
    """Returns a copy of a ViT or pyramid built for another `image_size`, or of a text model for another `context`.

    `mode="interpolate"`, the default for images, stretches unshared tables and learned positions over the new grid:
    the same scene at another resolution. `mode="extend"`, the default for text, keeps every offset's and position's
    weights and repeats the outermost: more room at the same scale. Rows under "clip", "log" or a `max_distance` always
    keep their offsets.

    Raises:
        ValueError: for a size that does not suit the model, or a mixer whose weights belong to slots.

    Example:
        small = create_model("vit-a", depth=1, image_size=32, patch_size=8)
        logits = resize(small, image_size=48)(torch.randn(1, 3, 48, 48))  # (1, 1000)
    """
    old = unwrap(model)
    config = _resized_config(old.config, image_size, context)
    mode = one_of("mode", ("extend" if context else "interpolate") if mode is None else mode, MODES)
    stretch = mode == "interpolate"
    backends = (mixer.backend for mixer in old.mixers if hasattr(mixer, "backend"))
    specs = [
        MixerSpec(spec.name, {**spec.options, "backend": next(backends)}) if "backend" in spec.options else spec
        for spec in config.mixers
    ]
    sample = next(old.parameters())
    new = cast(build_empty(replace(config, mixers=tuple(specs))), sample.dtype)
    check_memory(new, device=sample.device)

    state = plain_state(old.state_dict())
    moved = {}
    if "positions" in state:
        moved["positions"] = _resize_positions(state["positions"], old.config.grid, config.grid, stretch)
    paths = {module: path for path, module in new.named_modules()}
    for before, after in zip(old.mixers, new.mixers, strict=True):
        for name, weight in after.named_parameters():
            key = f"{paths[after]}.{name}"
            if name.endswith("_table") and before.geometry != after.geometry:
                moved[key] = _resize_table(state[key], before.geometry, after.geometry, stretch)
            elif state[key].shape != weight.shape:
                own = next(spec.name for spec in specs if MIXERS[spec.name] is type(after))
                raise ValueError(f"{own} has weights for each slot, so it cannot be resized")
    state = {key: moved[key] if key in moved else value.clone() for key, value in state.items()}
    return assemble(new, state, "this model cannot be resized").train(old.training)


def _resized_config(config: ModelConfig, image_size: Any, context: Any) -> ModelConfig:
    if config.family == "points":
        raise ValueError("a model of points takes any number of them, and has no size to change")
    if isinstance(config, ViTConfig | PyramidConfig) and image_size is not None and context is None:
        return replace(config, image_size=per_axis("image_size", image_size, len(config.image_size)))
    if isinstance(config, TextConfig) and context is not None and image_size is None:
        return replace(config, context=context)
    expected = "image_size" if isinstance(config, ViTConfig | PyramidConfig) else "context"
    raise ValueError(f"a {config.family} is resized by {expected} alone, got {image_size=} and {context=}")


def _blend(x: Tensor, axis: int, low: Tensor, high: Tensor, share: Tensor) -> Tensor:
    """Along `axis`, the slices at `low`, each moved by its `share` of the way towards the one at `high`."""
    result = x.index_select(axis, low.to(x.device))
    if share.any():
        shape = [-1 if other == axis else 1 for other in range(x.ndim)]
        result.lerp_(x.index_select(axis, high.to(x.device)), share.to(x).view(shape))
    return result


def _resize_positions(positions: Tensor, old: tuple[int, ...], new: tuple[int, ...], stretch: bool) -> Tensor:
    slots = torch.Size(old).numel()
    x = positions[-slots:].unflatten(0, old)
    for axis, (before, after) in enumerate(zip(old, new, strict=True)):
        place = torch.arange(after, dtype=torch.float64, device="cpu")
        place = ((place + 0.5) * before / after - 0.5 if stretch else place).clamp(0, before - 1)
        x = _blend(x, axis, place.floor().long(), place.ceil().long(), place.frac())
    return torch.cat([positions[:-slots], x.flatten(0, -2)])


def _resize_table(table: Tensor, old: Geometry, new: Geometry, stretch: bool) -> Tensor:
    if old.absolute:
        raise ValueError("sharing=absolute has a matrix per pair of slots, so it cannot be resized; sharing=none can")
    if old.causal:  # one axis, holding the rows from the zero offset onward
        low, high, share = (part[new.axes[0].half :] for part in _sources(old.axes[0], new.axes[0], stretch))
        return _blend(table, 0, low - old.axes[0].half, high - old.axes[0].half, share)
    rows = torch.Size(old.table_shape).numel()
    x = table[:rows].unflatten(0, old.table_shape)
    for axis, (before, after) in enumerate(zip(old.axes, new.axes, strict=True)):
        x = _blend(x, axis, *_sources(before, after, stretch))
    return torch.cat([x.flatten(0, len(old.axes) - 1), table[rows:]])


def _sources(old: Axis, new: Axis, stretch: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each new row, the two old rows that it lies between and how far along."""
    reach = new.size // 2 if new.sharing == "wrap" else max(new.size - 1, new.radius, new.max_distance or 0)
    offsets = torch.arange(-reach, reach + 1, device="cpu")
    offsets = offsets[new.reaches(offsets)]
    # Any of a row's offsets would do: where several share it, they share an old row too.
    offset = offsets.new_zeros(new.rows).scatter_reduce(0, new.row(offsets), offsets, "amax", include_self=False)
    place = offset.double()
    if stretch and not old.any_length and old.max_distance is None:
        place = place * old.size / new.size
    elif old.sharing == "wrap":
        limit = min(old.size // 2, old.half)
        place = place.clamp(-limit, limit)
    return old.row(place.floor().long()), old.row(place.ceil().long()), place - place.floor()
