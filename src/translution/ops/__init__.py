"""The operators under the layers. Each folder has one's definition in plain PyTorch, beside its fast paths."""

from translution.ops.dispatch import BACKENDS
from translution.ops.relative.operator import relative_attention

__all__ = ["BACKENDS", "relative_attention"]
