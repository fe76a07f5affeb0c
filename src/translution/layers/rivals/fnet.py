"""FNet (arXiv 2105.03824)."""

import math

import torch
from torch import Tensor

from translution.layers.core.base import Layout
from translution.layers.core.token_mixer import TokenMixer, no_autocast, precise


class FNet(TokenMixer):
    """The real part of the Fourier transform over tokens and channels.

    The published form takes no mask. Here each sample is transformed over its unmasked tokens, as it would be alone.
    """

    supports = ("class_token", "padding", "left_padding", "smaller", "larger")
    wants_positions = wants_class_token = True
    layout = Layout(norm="post", eps=1e-12, gelu="tanh")

    def why_not(self, ability: str) -> str:
        return "every frequency sums over all tokens"

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...]) -> Tensor:
        if not x.shape[0]:  # which the transforms refuse
            return x.clone()
        if mask is None:
            return torch.fft.fft2(precise(x)).real.to(x.dtype)
        # The lengths differ within the batch, so over the tokens each sample gets a matrix of its own.
        spectrum, place, length = torch.fft.fft(precise(x)), mask.cumsum(1) - 1, mask.sum(1).clamp(min=1)[:, None, None]
        angles = (place[:, :, None] * place[:, None] % length).to(spectrum.real.dtype) / length * (2 * math.pi)
        with no_autocast(x):
            return (angles.cos() @ spectrum.real + angles.sin() @ spectrum.imag).to(x.dtype)
