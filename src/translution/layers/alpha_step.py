"""α's whole `forward` for one cached token, in one native call. Separate calls cost more than their arithmetic."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.core.base import is_watched
from translution.layers.core.softmax import Call
from translution.ops import library, native
from translution.ops.kernel import are_real
from translution.ops.relative import step


def _is_plain(linear: Any, biased: bool) -> bool:
    """Whether nobody could tell that it was not called: no adapter, quantiser or hook has been put on it."""
    return type(linear) is nn.Linear and not is_watched(linear) and (linear._parameters["bias"] is not None) == biased


def decode(layer: Any, call: Call) -> Tensor | None:
    """The output of an `AlphaTranslution`, or None unless this is a plain step of one with all three tables."""
    x, cache, pairs, (dropout, backend, need_weights) = call.inputs[0], call.cache, call.pairs, call.options
    if cache is None or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return None
    if layer.rope or layer.relative != "qkv" or dropout or need_weights or call.outputs or pairs.mask is not None:
        return None
    if pairs.bias is not None:
        return None
    linears = proj, down, up, out = layer.proj, layer.down, layer.up, layer.out
    if x.shape[1] != 1 or len(x) > step.LARGEST_BATCH or not all(_is_plain(part, part is out) for part in linears):
        return None
    weights = layer.q_table, layer.k_table, layer.v_table, proj.weight, down.weight, up.weight, out.weight, out.bias
    if not (are_real(x, *weights) and native.takes(backend, native.FLOAT32, x, *weights)):
        return None

    (batch, _, dim), heads, inner, width = x.shape, layer.heads, layer.inner, layer.rank * layer.heads
    key_rows, address, rows, _ = step.rows_of_keys(pairs.geometry.text, pairs.region)
    shapes = [(inner + 2 * layer.kv_inner, dim), (3 * width, dim), (inner, width), (dim, inner), (dim,)]
    if [weight.shape for weight in weights if weight.is_contiguous()] != [(rows, width, width)] * 3 + shapes:
        return None
    layout = [(batch, layer.kv_heads, layer.head_dim), (batch, width)] * 2
    if (held := cache.reserve(layout, pairs.geometry.axes[0].max_distance)) is None:
        return None

    x, y, pointers = x.contiguous(), x.new_empty(batch, 1, dim), [weight.data_ptr() for weight in weights]
    views = native.views_from(*held)
    sizes = batch, heads, heads // layer.kv_heads, len(key_rows), layer.head_dim, layer.rank, rows
    attention = *sizes, torch.get_num_threads(), layer.head_dim**-0.5 / 2, address, *pointers[:3], (), (), *views
    arguments = library.struct("LayerStepCall")(attention, dim, x.data_ptr(), *pointers[3:], y.data_ptr())
    native.check(library.kernels().layer_step(ctypes.byref(arguments)), x)
    return y
