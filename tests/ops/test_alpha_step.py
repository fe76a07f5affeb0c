"""α's kernel for a whole decoding step, against one pass of the definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from translution import AlphaTranslution
from translution.geometry import Geometry, Pairs, Region
from translution.layers import alpha_step
from translution.layers.core.cache import Cache
from translution.ops.relative import definition, step
from translution.ops.relative.definition import Problem


@torch.no_grad()
def steps_in_the_kernel(layer, x):
    """Feeds `x` token by token, and checks the result."""
    decode, cache, ran = alpha_step.decode, Cache(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alpha_step, "decode", lambda *arguments: ran.append(decode(*arguments)) or ran[-1])
        found = torch.cat([layer(token, cache=cache) for token in x.split(1, 1)], 1)
    layer.backend = "reference"
    torch.testing.assert_close(found, layer(x), rtol=1e-4, atol=1e-5)
    return sum(y is not None for y in ran)


@settings(max_examples=25)
@given(
    dim=st.sampled_from([5, 32, 200]),
    head_dim=st.sampled_from([3, 16, 50]),
    kv_heads=st.sampled_from([1, 2, 4]),
    rank=st.sampled_from([1, 8]),
    batch=st.sampled_from([1, 3]),
    options=st.sampled_from([{}, {"max_distance": 2}, {"sharing": "log", "radius": 1}, {"sharing": "absolute"}]),
)
def test_it_equals_one_pass(instruction_set, threads, dim, head_dim, kv_heads, rank, batch, options):
    threads(3)
    layer = AlphaTranslution(dim, 4, 12, head_dim=head_dim, kv_heads=kv_heads, rank=rank, causal=True, **options)
    assert steps_in_the_kernel(layer, torch.randn(batch, 12, dim)) >= 6


@settings(max_examples=40)
@given(
    keys=st.sampled_from([5, 6, 200]),
    rank=st.sampled_from([1, 5, 16]),
    sharing=st.sampled_from(["clip", "log"]),
    relative=st.sampled_from(["qkv", "qv", "kv"]),
    hidden=st.sampled_from([0, 0.5]),
)
def test_far_keys_that_share_a_row(instruction_set, threads, keys, rank, sharing, relative, hidden):
    threads(3)
    geometry, width = Geometry.create(32, causal=True, sharing=sharing, radius=2), 4 * rank
    shapes = (4, 1), (2, keys), (2, keys)
    dense = [torch.randn(3, heads, tokens, 7) for heads, tokens in shapes]
    narrow = [torch.randn(3, tokens, width) for _, tokens in shapes]
    tables = [torch.randn(geometry.rows, width, width) / width if x in relative else None for x in "qkv"]
    mask = (torch.rand(3, 1, 1, keys) >= hidden) | (torch.arange(keys) == keys - 1)
    pairs = Pairs(geometry, Region((keys,), (keys - 1, keys), ((0, keys),)), mask)
    problem = Problem(pairs, 4, 0.5, *dense, *narrow, *tables)
    with torch.no_grad():
        assert step.supports(problem)
        found, expected = step.attend(problem), definition.attend(problem)
    torch.testing.assert_close(found[:2], expected[:2], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.up.register_forward_hook(lambda _, x, y: 2 * y),
        lambda layer: layer.proj.register_forward_pre_hook(lambda _, x: 2 * x[0]),
        lambda layer: setattr(layer.down, "forward", lambda x: x[..., :1].expand(-1, -1, 48)),
        lambda layer: setattr(layer, "up", nn.Linear(16, 8)),
        lambda layer: setattr(layer, "out", nn.Sequential(layer.out, nn.Tanh())),
        lambda layer: setattr(layer.out, "weight", nn.Parameter(torch.randn(8, 8).T)),
        lambda layer: setattr(layer, "rope", True),
        lambda layer: parametrizations.weight_norm(layer.out),
        lambda layer: prune.random_unstructured(layer.proj, "weight", 0.5),
    ],
)
def test_it_stands_back_from_a_changed_layer(change):
    change(layer := AlphaTranslution(8, 2, 6, causal=True))
    assert steps_in_the_kernel(layer, torch.randn(2, 6, 8)) == 0
