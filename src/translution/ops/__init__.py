"""The two differentiable primitives that both layers are made of."""

from translution.ops.dispatch import BACKENDS
from translution.ops.primitives import pair_scores, pair_values

__all__ = ["BACKENDS", "pair_scores", "pair_values"]
