"""Hands a model's Linears, norms, MLPs and dropout to the fused operators, whatever its mixers.

Only the model that `train` built is changed, and only while it trains: it is scored as a loaded copy would be.
"""

from typing import Any

from torch import Tensor, nn

from translution.models.base import Model
from translution.models.block import Block, SquaredReLU
from translution.ops.fused.dropout import dropout
from translution.ops.fused.linear import linear, mlp, product_dtype
from translution.ops.fused.norm import layer_norm


class FusedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias) if self.training else super().forward(x)


class FusedNorm(nn.LayerNorm):
    """Before a branch, whose products would round its result anyway."""

    def forward(self, x: Tensor) -> Tensor:
        return (
            layer_norm(x, self.weight, self.bias, self.eps, product_dtype(x)) if self.training else super().forward(x)
        )


class FusedDropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training and self.p else x


class FusedMLP(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        layers: Any = self
        up, activation, between, down = layers
        if not self.training or between.p:
            return super().forward(x)
        tanh = getattr(activation, "approximate", None) == "tanh"
        name = "squared_relu" if isinstance(activation, SquaredReLU) else "tanh_gelu" if tanh else "gelu"
        return mlp(x, up.weight, up.bias, down.weight, down.bias, name)


def fuse(model: Model) -> None:
    """For first derivatives on a CPU. Anything else would run, but by the operators' definitions."""
    for module in model.modules():
        _turn(module, nn.Linear, FusedLinear)
        _turn(module, nn.Dropout, FusedDropout)
        if isinstance(module, Block):
            _turn(getattr(module, "mlp", None), nn.Sequential, FusedMLP)
            if module.layout.norm != "post" and module.layout.residual:  # else its result is the residual stream
                _turn(module.mixer_norm, nn.LayerNorm, FusedNorm)
                _turn(getattr(module.cross, "norm", None), nn.LayerNorm, FusedNorm)
                _turn(getattr(module, "mlp_norm", None), nn.LayerNorm, FusedNorm)


def _turn(module: Any, plain: type, fused: type) -> None:
    if type(module) is plain:
        module.__class__ = fused
