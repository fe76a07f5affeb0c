"""All products of pairs with their rows of a table are gradients of one form, which is linear in each operand:

    F = Σ_ij weights_ij · (xq_i · tq[row]) · (xk_j · tk[row])        over samples, heads and the pairs that attend

The scores are ∂F/∂weights. The values are ∂F/∂xq, with no `tq`. Their backward passes put the incoming gradient in that
operand's place, and take the gradients by the others. So a backend is one function, `run`, from a `Form` to a gradient
or None for each operand. It computes the pairs in `plan.runs`, of which there are some, and leaves zeros for all other
pairs and rows. Its results are contiguous, and none is a view.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from translution.geometry import PairPlan

WEIGHTS, XQ, XK, TQ, TK = range(5)
QUERIES, KEYS = 0, 1  # a side's input is `XQ + side`, and its table `TQ + side`

# The gradients that each job takes, by the name of its entry point in `csrc/`.
JOBS = {
    "scores_forward": (WEIGHTS,),
    "scores_backward": (XQ, XK, TQ, TK),
    "values_forward": (XQ,),
    "values_backward": (WEIGHTS, XK, TK),
}


def weights_dtype(activations: torch.dtype, device: torch.device) -> torch.dtype:
    """Beside bfloat16 on a CPU, scores and weights stay float32."""
    return torch.float32 if activations == torch.bfloat16 and device.type == "cpu" else activations


class Form(NamedTuple):
    """`weights` is (batch, heads, queries, keys), an input (batch, tokens, in), and a table (rows, in, out).

    A side without a table is `out` wide. An operand whose gradient alone is taken may be None. The rest are checked,
    contiguous and not empty. The inputs share one dtype. Under autocast a table has another, and so may `weights`.
    """

    job: str
    plan: PairPlan
    heads: int
    operands: Sequence[Any]

    @property
    def table(self) -> Tensor:
        return self.operands[TQ if self.operands[TK] is None else TK]

    @property
    def wanted(self) -> list[int]:
        return [place for place in JOBS[self.job] if place < TQ or self.operands[place] is not None]

    def dtype(self, place: int) -> torch.dtype:
        x = self.operands[XK if self.operands[place] is None else place]
        return weights_dtype(x.dtype, x.device) if place == WEIGHTS and self.operands[place] is None else x.dtype

    def shape(self, place: int) -> Sequence[int]:
        if self.operands[place] is not None:
            return self.operands[place].shape
        batch, (queries, keys) = self.operands[XK].shape[0], self.plan.shape
        return (batch, self.heads, queries, keys) if place == WEIGHTS else (batch, queries, self.table.shape[2])
