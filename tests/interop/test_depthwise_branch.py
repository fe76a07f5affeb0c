import itertools

import pytest
import torch
from torch.testing import assert_close

from translution.interop import masks
from translution.interop.conversion import find_host


def by_loops(branch, x, grid):
    """The formula of the class's docstring, a token and an offset at a time."""
    values, gates = (x @ branch.down.T).chunk(2, 2)
    places = list(itertools.product(*map(range, grid)))
    prefix, sums = x.shape[1] - len(places), torch.zeros_like(values)
    for offset, weight in zip(branch.stencil.offsets, branch.near_weight, strict=True):
        if not any(offset):
            sums[:, :prefix] += values[:, :prefix] * weight
        for index, place in enumerate(places):
            if (source := tuple(at - step for at, step in zip(place, offset, strict=True))) in places:
                sums[:, prefix + index] += values[:, prefix + places.index(source)] * weight
    return (sums * (1 + gates)) @ branch.up.T / branch.rank**0.5


@pytest.mark.parametrize(
    ("name", "grid"),
    [("llama", (7,)), ("llama", (1,)), ("bert", (7,)), ("vit", (4, 6)), ("vit", (1, 2)), ("dinov2-registers", (4, 4))],
)
def test_the_branch_is_its_formula(hosts, name, grid):
    host = find_host(hosts.trained(name, "depthwise:rank=3,radius=2").double())
    branch = host.branches()[0]
    x = torch.randn(2, host.prefix + torch.Size(grid).numel(), 24, dtype=torch.float64, requires_grad=True)
    outputs = branch(*branch.project(x), grid=grid, sees=None), by_loops(branch, x, grid)
    assert_close(*([y, *torch.autograd.grad(y.square().sum(), [x, *branch.parameters()])] for y in outputs))


@pytest.mark.parametrize("implementation", ["eager", "flex_attention"])
def test_every_attention_implementation_gives_the_same(hosts, implementation):
    ids, mask = hosts.inputs("llama"), torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    models = (hosts.trained("llama", "depthwise", attn_implementation=name) for name in ("sdpa", implementation))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        assert_close(*(model(ids, attention_mask=mask).logits[mask.bool()] for model in models), rtol=1e-4, atol=1e-4)


def test_packed_sequences_do_not_see_each_other(hosts, mixer):
    model, ids = hosts.trained("llama", mixer), hosts.inputs("llama")[:1]
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), use_cache=False).logits
    assert_close(packed, torch.cat([model(part).logits for part in ids.split([4, 5], 1)], 1), rtol=1e-4, atol=1e-4)


def test_flash_attentions_masks_name_the_same_pairs():
    query, key = torch.arange(5)[:, None], torch.arange(5).expand(5, 5)
    padding, documents = torch.tensor([[0, 1, 1, 1, 1]]), torch.tensor([[0, 0, 1, 1, 1]])
    assert torch.equal(masks.by_padding(padding, True, query, key)[0], padding.bool() & (key <= query))
    for keywords in ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, {"position_ids": torch.tensor([[0, 1, 0, 1, 2]])}):
        found = masks.packed_documents(keywords, torch.empty(1, 5, 3))
        assert torch.equal(masks.by_documents(found, False, query, key)[0], documents == documents.T)
