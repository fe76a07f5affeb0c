"""An lm's cached token in one native call for each block."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mixers.listed import shaken
from models.tiny import ids, lm
from translution.models.families import gpt

TOKENS = 14


def model_of(mixer="near+depthwise", **options):
    return shaken(lm(mixer, depth=2, dtype=torch.float32, **options))


@torch.no_grad()
def steps_in_the_kernel(model, x, prompt=1):
    """Feeds the rest of `x` token by token, and checks the logits."""
    decode, cache, ran = gpt.decode, model.new_cache(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpt, "decode", lambda *arguments: ran.append(decode(*arguments)) or ran[-1])
        found = torch.cat([model(part, cache=cache) for part in x.split([prompt, *[1] * (x.shape[1] - prompt)], 1)], 1)
    expected = model.double()(x)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-4 * expected.abs().max())
    return [sum(y is not None for y in ran[block::2]) for block in range(2)]


@settings(max_examples=30)
@given(
    dim=st.sampled_from([6, 32, 203]),
    head_dim=st.sampled_from([3, 16, 50]),
    radius=st.sampled_from([0, 1, 3]),
    options=st.sampled_from(["", ",kv_heads=1", ",kv_heads=2", ",rope=false", ",max_distance=4"]),
    batch=st.sampled_from([1, 3]),
    prompt=st.sampled_from([1, 2, 6]),
)
def test_it_equals_one_pass(instruction_set, threads, dim, head_dim, radius, options, batch, prompt):
    threads(3)
    mixer = f"near:radius={radius}+depthwise:radius={radius}{options}"
    model = model_of(mixer, dim=dim, heads=4, head_dim=head_dim, mlp_dim=2 * dim + 1)
    near, depthwise = steps_in_the_kernel(model, ids(TOKENS, batch), prompt)
    assert near >= TOKENS - prompt and depthwise >= 5  # the others make room in the cache


def test_long_attention_on_threads(instruction_set, threads):
    threads(3)
    assert min(steps_in_the_kernel(model_of(heads=3, head_dim=64), ids(150), prompt=140)) == 9


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "hook": lambda block: block.mlp.up.register_forward_hook(lambda module, inputs, y: 2 * y),
    "hook on the block": lambda block: block.register_forward_hook(lambda module, inputs, y: 2 * y),
    "adapter": lambda block: setattr(block.mixer.out, "__class__", Doubled),
    "bias": lambda block: setattr(block.mlp.down, "bias", nn.Parameter(torch.ones(16))),
    "norm with weights": lambda block: setattr(block, "mlp_norm", shaken(nn.LayerNorm(16)).eval()),
    "strides": lambda block: setattr(block.mlp.up.weight, "data", block.mlp.up.weight.T.contiguous().T),
    "backend": lambda block: setattr(block.mixer, "backend", "torch"),
    "training": lambda block: block.train(),
}


@pytest.mark.parametrize("block", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_block_that_was_changed_runs_its_modules(instruction_set, change, block):
    model = model_of()
    CHANGES[change](model.blocks[block])
    counts = steps_in_the_kernel(model, ids(TOKENS))
    assert counts[block] == 0 < counts[1 - block]


@pytest.mark.parametrize("options", [{"mixer": "attention+depthwise:conv=false"}, {"norm": "post"}, {"block": "paper"}])
def test_other_blocks_run_their_modules(options):
    assert steps_in_the_kernel(model_of(**options), ids()) == [0, 0]
