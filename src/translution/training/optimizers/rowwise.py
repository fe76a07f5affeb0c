"""RMSprop with one second moment for each row, for tables of which a step reads few rows.

With no momentum and no weight decay, a row that is not read does not move. So a sparse gradient gives the dense result.
"""

import torch
from torch import Tensor


def step(weight: Tensor, squares: Tensor, *, count: int, lr: float, beta: float, eps: float) -> None:
    """Takes step number `count`. `squares` is (rows, 1). A sparse gradient must be coalesced."""
    grad: Tensor = weight.grad  # type: ignore[assignment]
    values = grad.values() if grad.is_sparse else grad
    fresh = values.square().mean(1, keepdim=True).mul_(1 - beta)
    squares.mul_(beta)
    if grad.is_sparse:
        rows = grad.indices()[0]
        own = squares.index_add_(0, rows, fresh)[rows]
    else:
        own = squares.add_(fresh)
    values.mul_(-lr / (own / (1 - beta**count)).sqrt_().add_(eps))
    weight.index_add_(0, rows, values) if grad.is_sparse else weight.add_(values)


def coalesced(grad: Tensor) -> Tensor:
    """`grad.coalesce()`, which on a CPU makes a call for each row."""
    rows, places = grad._indices()[0].unique(return_inverse=True)
    values = grad._values().new_zeros(len(rows), grad.shape[1]).index_add_(0, places, grad._values())
    with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns if told so by a keyword
        return torch.sparse_coo_tensor(rows[None], values, grad.shape, is_coalesced=True)
