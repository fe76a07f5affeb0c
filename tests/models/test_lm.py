"""The lm family: its plan, its lean blocks and its hashed n-grams."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mixers.listed import able, layer, shaken, tokens
from models.tiny import gpt, ids, lm
from translution import create_model, load, resize, save
from translution.models.families.ngrams import ngram_rows


@pytest.mark.parametrize("causal", [False, True])
def test_near_is_the_depthwise_layer_without_its_attention(causal):
    near, both = layer("near", (3, 4), causal=causal), layer("depthwise:conv=false", (3, 4), causal=causal)
    with torch.no_grad():
        both.out.weight.zero_(), both.out.bias.zero_()
        both.proj.weight[-8:], both.near_weight[:] = near.out.weight, near.near_weight
    assert_close(near(x := tokens(12)), both(x))


@pytest.mark.parametrize(("depth", "plan"), [(1, "d"), (2, "nd"), (3, "ndn"), (4, "nndn"), (8, "dnndnndn")])
def test_the_plan_follows_the_depth(depth, plan):
    assert "".join(spec.name[0] for spec in lm(depth=depth).config.mixers) == plan


def test_the_sizes():
    small, base = (create_model(name, device="meta") for name in ("lm-a", "lm-base"))
    assert sum(p.numel() for part in (small.blocks, small.head) for p in part.parameters()) == pytest.approx(1e6, 0.3)
    assert base.count_parameters() == pytest.approx(120e6, 0.05)


def test_a_fresh_model_is_undecided_and_its_blocks_change_nothing():
    model, x = lm("near+attention:position=rope+near"), ids()
    assert F.cross_entropy(model(x).mT, x).item() == pytest.approx(math.log(23))
    first = model.embedding(x)
    assert all(torch.equal(block(first, first=first), first) for block in model.blocks)


def test_every_parameter_learns():
    model = shaken(lm())
    model(ids()).square().sum().backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []


@pytest.mark.parametrize("mixer", [None, *(name for name in able("causal") if ":" not in name)])
@torch.no_grad()
def test_pieces_through_the_cache_equal_one_pass(mixer):
    model, x = shaken(lm(mixer)), ids()
    cache = model.new_cache()
    assert_close(torch.cat([model(part, cache=cache) for part in x.split([1, 1, 3, 1, 2], 1)], 1), model(x))
    assert torch.equal(model.generate(x[:, :3], 12), model.generate(x[:, :3], 12, cache=False))


@torch.no_grad()
def test_left_padding_changes_nothing():
    model, x, mask = shaken(lm()), ids(), torch.arange(8) >= torch.tensor([[3], [0]])
    assert_close(model(x.masked_fill(~mask, -100), mask=mask)[:1, 3:], model(x[:1, 3:]))
    mask = mask[:, :4]
    assert torch.equal(model.generate(x[:, :4], 20, mask=mask)[:1, 3:], model.generate(x[:1, 3:4], 20))


@torch.no_grad()
def test_a_mask_of_pairs_keeps_n_grams_apart():
    model, x, group = shaken(lm()), ids(), torch.arange(8) // 3
    assert_close(model(x, mask=(group[:, None] == group).expand(2, 8, 8))[:, 3:6], model(x[:, 3:6]))


@pytest.mark.parametrize("make", [lm, lambda: gpt("attention"), lambda: gpt("alpha:rank=2+lightconv")])
@torch.no_grad()
def test_packed_documents_get_the_logits_that_they_get_alone(make):
    model, x, documents = shaken(make()), ids(), torch.tensor([[7, 7, 7, 2, 7, 7, 7, 7]] * 2)
    alone = torch.cat([model(part) for part in x.split([3, 1, 4], 1)], 1)
    assert model.takes_documents and not gpt("near+gmlp").takes_documents
    assert_close(model(x, documents=documents), alone)
    mask = (torch.arange(8) != 4).expand(2, 8)
    assert_close(model(x, documents=documents, mask=mask)[:, 5:], model(x[:, 5:]))
    with pytest.raises(ValueError, match="documents must have shape"):
        model(x, documents=documents[:, 1:])


def test_the_rows_of_n_grams_are_pinned_and_spread_evenly():
    assert ngram_rows(torch.tensor([[5, 0, 2**24 - 1]]), 1000, None, None).tolist() == [
        [[216, 7], [701, 492], [434, 912]]
    ]
    rows = ngram_rows(torch.cartesian_prod(*[torch.arange(32)] * 3), 4096, None, None)[:, 2]
    assert len(rows[:, 0].unique()) > 850 and rows[:, 1].bincount().max() < 25  # at random: 906, and 20


@torch.no_grad()
def test_it_is_resized_saved_and_loaded(tmp_path):
    model, x = shaken(lm()), ids()
    save(resize(model, context=20), tmp_path)
    assert torch.equal(load(tmp_path)(x), model(x)) and load(tmp_path).config.context == 20
    assert model(ids(50)).shape == (2, 50, 23)


def test_a_gpt_is_stored_without_the_newer_options(tmp_path):
    save(gpt(), tmp_path)
    assert not {"block", "ngrams"} & json.loads((tmp_path / "config.json").read_text()).keys()


def test_it_compiles_as_one_graph():
    torch.compiler.reset()
    model, x = shaken(lm(depth=2)), ids()
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


@pytest.mark.parametrize(("options", "message"), [({"block": "fat"}, "block"), ({"ngrams": -1}, "ngrams")])
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        lm(**options)
