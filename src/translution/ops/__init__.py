"""The operator under the layers, the two differentiable primitives under it, and their backends."""

from translution.ops.dispatch import BACKENDS
from translution.ops.operator import relative_attention
from translution.ops.primitives import pair_scores, pair_values

__all__ = ["BACKENDS", "pair_scores", "pair_values", "relative_attention"]
