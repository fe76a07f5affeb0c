"""The model of molecules and point clouds."""

from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.point import PointTranslution
from translution.models.base import Model
from translution.models.config import PointConfig
from translution.models.families.repulsion import repulsion
from translution.ops.points.neighbours import Verlet


class PointModel(Model):
    """An embedding, blocks, LayerNorm, and a Linear on each point, summed or averaged over each example."""

    config: PointConfig

    def __init__(self, config: PointConfig, *, backend: str = "auto") -> None:
        super().__init__(config, causal=False, class_token=False, backend=backend)
        self.embedding = nn.Parameter(torch.empty(config.channels, config.dim))
        self.state_embedding = nn.Parameter(torch.empty(config.states, config.dim)) if config.states else None
        self.head = _Head(config.dim, config.classes)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.state_embedding is not None:  # so that a state which fine-tuning adds starts as the usual one
            nn.init.zeros_(self.state_embedding)

    @staticmethod
    def _build_mixers(config: Any, backend: str, **host: Any) -> list[Any]:
        shared = {name: getattr(config, name) for name in ("dim", "heads", "cutoff", "axes", "symmetry")}
        shared |= {"head_dim": config.head_dim, "dropout": config.dropout}
        chosen = [{"backend": backend} if spec.options["backend"] == "auto" else {} for spec in config.mixers]
        return [
            PointTranslution(**shared, **{**spec.options, **own})
            for spec, own in zip(config.mixers, chosen, strict=True)
        ]

    def forward(
        self,
        features: Tensor,
        positions: Tensor,
        batch: Tensor | None = None,
        *,
        cell: Tensor | None = None,
        examples: int | None = None,
        state: Tensor | None = None,
        cache: Verlet | None = None,
    ) -> Tensor:
        """(points,) numbers of elements or (points, channels) features in, and (examples, classes) out.

        `positions`, `batch` and `cell` are those of `PointTranslution`. Give `examples` if the last ones may be empty.
        `state` is (examples, states).
        """
        x, encoded = self._embed_points(features), {}
        if self.state_embedding is not None:
            if state is None or state.shape[1:] != (self.config.states,):
                raise ValueError(f"state must be a tensor of shape (examples, {self.config.states})")
            shifts = state.to(x.dtype) @ self.state_embedding
            x = x + (shifts if batch is None else shifts.index_select(0, batch))
        x = self.dropout(x)
        for block in self._blocks():
            if (basis := block.mixer.basis) not in encoded:
                encoded[basis] = block.mixer.encode(x, positions, batch, cell, self.config.depth, cache)
            x = block(x, pairs=encoded[basis])
        each = self.head(self.norm(x))
        each = each.to(torch.promote_types(each.dtype, torch.float32))
        if self.config.core and (core := repulsion(self.config, features, encoded[basis])) is not None:
            each = each + core[:, None]
        counts = torch.bincount(
            x.new_zeros(len(x), dtype=torch.int64) if batch is None else batch, minlength=examples or 1
        )
        sums = (
            each.sum(0, keepdim=True)
            if batch is None
            else each.new_zeros(len(counts), each.shape[1]).index_add(0, batch, each)
        )
        return sums if self.config.pool == "sum" else sums / counts.clamp(min=1)[:, None]

    def attention_maps(self, inputs: Tensor, *, mask: Tensor | None = None) -> list[Tensor | None]:
        raise TypeError("a model of points has weights only for the pairs within its cutoff, and no maps")

    def _embed_points(self, features: Tensor) -> Tensor:
        channels = self.config.channels
        if isinstance(features, Tensor) and features.is_floating_point() and features.shape[1:] == (channels,):
            return features @ self.embedding * channels**-0.5
        if not isinstance(features, Tensor) or features.is_floating_point() or features.ndim != 1:
            raise ValueError(f"features must be (points,) integers or (points, {channels}) floating-point numbers")
        if len(features) and not 0 <= features.min() <= features.max() < channels:
            raise ValueError(f"features must number the elements from 0 to {channels - 1}")
        return self.embedding.index_select(0, features)


class _Head(nn.Linear):
    def reset_parameters(self) -> None:
        """Small, since a sum over many points starts far from its target otherwise."""
        nn.init.normal_(self.weight, std=0.1 * self.in_features**-0.5)
        nn.init.zeros_(self.bias)
