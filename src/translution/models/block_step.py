"""A lean block's whole `forward` for one cached token, in one native call. Separate calls cost more than their work."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.core.base import Layout, is_watched
from translution.layers.core.cache import Cache
from translution.layers.depthwise import DepthwiseTranslution
from translution.layers.near import Near
from translution.models.block import Block, SquaredReLU
from translution.ops import library, native, rope
from translution.ops.kernel import are_real
from translution.ops.relative.step import LARGEST_BATCH

_MLP = nn.Identity, nn.LayerNorm, nn.Sequential, nn.Linear, SquaredReLU, nn.Dropout, nn.Linear, nn.Identity, nn.Dropout
# The modules of the blocks that `csrc/block_step.h` knows.
_KNOWN = [(Block, nn.LayerNorm, *mixer, nn.Linear, *_MLP) for mixer in ([Near], [DepthwiseTranslution, nn.Linear])]


def decode(block: Any, x: Tensor, first: Tensor, cache: Cache) -> Tensor | None:
    """The block's output, or None unless it is a known one, with nothing added, and this is a plain step."""
    (batch, tokens, dim), busy = x.shape, torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    if busy or not are_real(x, first) or tokens != 1 or batch > LARGEST_BATCH or first.shape != x.shape:
        return None
    modules = [*block.modules()]
    if tuple(map(type, modules)) not in _KNOWN or any(part.training or is_watched(part) for part in modules):
        return None
    mixer, up, down = modules[2], modules[-6].weight, modules[-3].weight
    attends, taps = type(mixer) is not Near, mixer.stencil.behind[0] + 1
    weights = [block.share, up, down, mixer.near_weight, mixer.out.weight]
    shapes = [(dim,), (len(up), dim), (dim, len(up)), (taps, dim), (dim, mixer.inner if attends else dim)]
    if attends:
        weights += mixer.out.bias, mixer.proj.weight, mixer.conv_weight
        shapes += (dim,), (width := sum(mixer.widths), dim), (taps, width)
    if block.layout != Layout() or not _are_all(weights, shapes, modules):
        return None
    if not (are_real(*weights) and native.takes(mixer.backend, native.FLOAT32, x, first, *weights)):
        return None

    position, keys, held = cache.seen, cache.seen - cache.start + 1, min(taps - 1, cache.seen)
    attention: tuple[Any, ...] = ()
    if attends:
        room = cache.reserve([(batch, mixer.kv_heads, mixer.head_dim)] * 2, mixer.geometry.axes[0].max_distance)
        if room is None:
            return None
        features = cache.recent(mixer.widths, x.new_empty(batch, 1, width), held)
        heads = mixer.heads, mixer.heads // mixer.kv_heads, mixer.head_dim
        attention = features.data_ptr(), *heads, keys, position, rope.BASE * mixer.rope, *native.views_from(*room)
    else:
        cache.seen += 1
    x, first, y = x.contiguous(), first.contiguous(), x.new_empty(x.shape)
    inputs = cache.recent((dim,), y, held)
    sizes = batch, dim, len(up), taps, held, torch.get_num_threads(), block.layout.eps
    call = library.struct("BlockStepCall")(*sizes, *map(native.address, (x, first, y, inputs, *weights)), *attention)
    native.check(library.kernels().block_step(ctypes.byref(call)), x)
    return y


def _are_all(weights: list[Tensor], shapes: list[tuple[int, ...]], modules: list[nn.Module]) -> bool:
    """Whether the weights lie as the kernel reads them, and the modules have no others."""
    count = sum(weight is not None for part in modules for weight in part._parameters.values())
    return count == len(weights) and [x.shape for x in weights if x is not None and x.is_contiguous()] == shapes
