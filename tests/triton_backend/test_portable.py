"""The portable backend as a GPU without Triton runs it. Tensors on the meta device take the same path as there."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from translution import Translution
from translution.ops.kernel import bind
from translution.ops.relative import pairwise

PRODUCTS = {torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm, torch.ops.aten.baddbmm}


class Meter(TorchDispatchMode):
    """Counts matrix products, and the most bytes that new tensors hold at one time."""

    def __init__(self, existing):
        super().__init__()
        self.products = self.held = self.peak = 0
        self.known = weakref.WeakSet(x.untyped_storage() for x in existing)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.products += function.overloadpacket in PRODUCTS
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self.known:
                self.known.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def test_few_large_calls_in_little_memory_and_no_waits(monkeypatch):
    """A meta tensor has no values, so any step that waited to read one would raise."""
    # With no custom op in front, which would hide their calls and skip their bodies on this device.
    monkeypatch.setattr(pairwise, "pair_scores", bind(4, pairwise._scores, pairwise._scores_backward, None))
    monkeypatch.setattr(pairwise, "pair_values", bind(3, pairwise._values, pairwise._values_backward, None))
    layer = Translution(192, 3, (14, 14), class_token=True, backend="torch", device="meta")
    x = torch.empty(8, 197, 192, device="meta", requires_grad=True)
    with Meter([x, *layer.parameters()]) as meter:
        layer(x).sum().backward()
    beyond = meter.peak - sum(weight.grad.nbytes for weight in layer.parameters())
    print(f"{meter.products} products for {layer.geometry.rows} offsets, and {beyond / 1e6:.0f} MB")
    assert 12 <= meter.products < layer.geometry.rows
    assert 0 < beyond < 1e9
