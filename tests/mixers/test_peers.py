"""Each mixer against another library's, and the published models against their parameter counts."""

import pytest
import torch
from torch.testing import assert_close

from mixers.peers import PAIRS
from translution import create_model, list_models


@pytest.mark.parametrize("peer", PAIRS)
def test_copied_weights_give_the_peers_result(peer):
    ours, theirs, x = PAIRS[peer](3, 4, 64)
    found, expected = ours(x), theirs(x)
    assert_close(found, expected, atol=1e-5, rtol=0)
    if x.requires_grad:
        upstream = torch.randn_like(found)
        assert_close(*(torch.autograd.grad(y, x, upstream) for y in (found, expected)), atol=1e-5, rtol=0)


COUNTS = {
    "mlp-mixer-s16": 18_528_264,
    "mlp-mixer-b16": 59_880_472,
    "ffn-stack-tiny": 7_676_332,
    "ffn-stack-base": 61_943_020,
    "resmlp-s12": 15_350_872,
    "resmlp-s24": 30_020_680,
    "gmlp-ti": 5_867_328,
    "gmlp-s": 19_422_656,
    "fnet-base": 82_861_056,
}


OURS = "vit-", "pyramid-", "gpt-", "lm-", "encoder-", "seq2seq-", "convs2s-", "points-"


def test_the_papers_models_have_their_parameter_counts():
    named = [name for name in list_models() if not name.startswith(OURS)]
    assert {name: create_model(name, device="meta").count_parameters() for name in named} == COUNTS


def test_fnets_hybrid_keeps_its_post_norm_blocks():
    model = create_model("fnet-base", mixer="fnet*10+attention*2", norm="post", device="meta")
    assert [block.layout.norm for block in model.blocks] == ["post"] * 12
    assert model.count_parameters() == COUNTS["fnet-base"] + 2 * (4 * 768**2 + 768)
