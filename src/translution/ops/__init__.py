"""The operator under the layers, the two differentiable primitives under it, and their backends."""

from translution.ops.dispatch import BACKENDS
from translution.ops.pairs.primitives import pair_scores, pair_values
from translution.ops.relative.operator import relative_attention

__all__ = ["BACKENDS", "pair_scores", "pair_values", "relative_attention"]
