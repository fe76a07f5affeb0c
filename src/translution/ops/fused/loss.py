"""Cross-entropy. With a language model's head it takes a few tokens at a time, so that all logits never exist at once.

The loss is the end of the graph, so each chunk's gradients are taken while its logits are at hand.
"""

from collections.abc import Sequence
from ctypes import byref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops import library, native
from translution.ops.fused.linear import product_dtype, rows
from translution.ops.fused.products import multiply
from translution.ops.kernel import Maybe, Memo, bind

# A chunk's logits fit a processor's last cache, or fill a GPU. With fewer rows, reading the head would set the pace.
CPU_LOGITS, GPU_LOGITS, FEWEST_ROWS = 2**21, 2**27, 512


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of `F.linear(x, weight)`, summed over the targets that are not negative."""
    if targets.shape != x.shape[:-1] or targets.dtype != torch.int64:
        raise ValueError(
            f"targets must be int64 of {tuple(x.shape[:-1])}, got {targets.dtype} of {tuple(targets.shape)}"
        )
    if targets.is_cpu and targets.numel() and not torch.compiler.is_compiling() and targets.max() >= len(weight):
        raise ValueError(f"target {int(targets.max())} is outside the vocabulary, 0 to {len(weight) - 1}")
    return _loss(rows(x.to(product_dtype(x))), weight, targets.flatten().contiguous())


def _definition(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(x, weight.to(x.dtype)).to(_wide(x))
    return F.cross_entropy(logits, targets.clamp(min=-1), ignore_index=-1, reduction="sum")


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _losses(logits: Tensor, targets: Tensor, weights: Maybe = None) -> Tensor:
    """Each row's loss. Its gradient replaces the logits."""
    if native.takes("auto", native.FLOAT32_OR_BFLOAT16, logits):
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        operands = map(native.address, (logits, targets, losses, weights))
        call = library.struct("CrossEntropyCall")(*logits.shape, native.threads_for(logits.numel()), *operands)
        native.check(library.kernels().cross_entropy(byref(call), logits.element_size()), logits)
        return losses
    counted, index = targets[:, None] >= 0, targets[:, None].clamp(min=0)
    scale = counted if weights is None else counted * weights[index]
    logs = logits.log_softmax(1, dtype=_wide(logits))
    own = logs.gather(1, index)
    torch.mul(logs.exp_().scatter_(1, index, own.expm1()), scale, out=logits)
    return -(own * scale).where(counted, 0)[:, 0]


def _forward(memo: Memo | None, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    size = min(len(x), max(FEWEST_ROWS, (CPU_LOGITS if x.is_cpu else GPU_LOGITS) // len(weight)))
    head, room, losses = weight.to(x.dtype), x.new_empty(size, len(weight)), []
    x_grad = x.new_empty(x.shape) if memo and memo.needed[0] else None
    weight_grad = weight.new_zeros(weight.shape) if memo and memo.needed[1] else None
    for start in range(0, len(x), size):
        chunk = x[part := slice(start, start + size)]
        logits = multiply(chunk, head.T, out=room[: len(chunk)])
        losses.append(_losses(logits, targets[part]))
        if x_grad is not None:
            multiply(logits, head, out=x_grad[part])
        if weight_grad is not None and weight.dtype == x.dtype:
            multiply(logits.T, chunk, weight_grad, out=weight_grad)
        elif weight_grad is not None:
            weight_grad += multiply(logits.T, chunk)
    if memo:
        memo.kept.extend((x_grad, weight_grad))
    return torch.cat(losses).sum()


def _backward(memo: Memo, grads: Sequence[Tensor], *_: Any) -> list[Maybe]:
    return [None if kept is None else kept * grads[0] for kept in memo.kept]


def _weighted_definition(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    wide = _wide(logits)
    return F.cross_entropy(logits.to(wide), targets.clamp(min=-1), weights.to(wide), ignore_index=-1, reduction="sum")


def _weighted_forward(memo: Memo | None, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    slopes = logits.clone(memory_format=torch.contiguous_format)
    if memo:
        memo.kept.append(slopes)
    return _losses(slopes, targets.contiguous(), weights.float().contiguous()).sum()


_loss = bind(2, _forward, _backward, _definition)
# Summed, from (rows, classes) logits, int64 targets of which a negative one is left out, and a weight for each class.
weighted_cross_entropy = bind(
    1,
    _weighted_forward,
    _backward,
    _weighted_definition,
    lambda logits, targets, weights: (targets.shape, weights.shape) == (logits.shape[:1], logits.shape[1:]),
)
