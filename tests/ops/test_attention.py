"""The kernel of plain attention, with its reach, documents and padding, against the definition in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import assert_agrees, assert_matches_reference, kernels_run
from translution import create_mixer
from translution.geometry import Geometry, Pairs
from translution.geometry.documents import numbered
from translution.ops.relative import attention, definition
from translution.ops.relative.definition import Problem


@settings(max_examples=60)
@given(
    tokens=st.sampled_from([1, 9, 32, 65, 150, 301]),
    head_dim=st.sampled_from([1, 7, 16, 42, 85]),
    distance=st.sampled_from([None, None, 0, 1, 23, 24, 140, 999]),
    breaks=st.sampled_from([None, 0.01, 0.3]),
    flags=st.tuples(*[st.booleans()] * 4),
    count=st.integers(1, 7),
)
def test_random_attention(instruction_set, threads, tokens, head_dim, distance, breaks, flags, count):
    causal, padded, grouped, narrow = flags
    threads(count)
    geometry = Geometry.create(tokens, causal=causal, max_distance=distance)
    mask = torch.rand(2, 1, 1, tokens) < 0.6 if padded else None
    documents = breaks and numbered((torch.rand(2, tokens) < breaks).cumsum(1))
    pairs = Pairs(geometry, geometry.all_pairs((tokens,)), mask, documents=documents)
    upstream = torch.randn(2, tokens, 2 * head_dim).bfloat16()
    inputs = [torch.randn(2, heads, tokens, head_dim).bfloat16() for heads in (2, *[2 - grouped] * 2)]

    def run(attend, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        out = attend(Problem(pairs, 2, head_dim**-0.5, *leaves)).dense
        assert out.dtype == dtype
        return dict(zip("yqkv", [out, *torch.autograd.grad(out, leaves, upstream.to(dtype))], strict=True))

    with kernels_run() as ran:
        found = run(attention.attend, torch.bfloat16 if narrow else torch.float32)
    assert ran == ["attention"] * 2
    assert_agrees(found, run(definition.attend, torch.float64), 1.5e-2 if narrow else 1e-5)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_local_attention_keeps_memory_in_proportion_to_the_length(backend):
    def saved_bytes(tokens):
        layer, sizes = create_mixer(f"attention:max_distance=16,backend={backend}", 8, 1, tokens, causal=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            layer(torch.randn(1, tokens, 8))
        return sum(sizes)

    assert saved_bytes(20_480) < 4.1 * saved_bytes(5_120)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_long_local_input_with_documents(backend, causal):
    layer = create_mixer("depthwise:max_distance=40", 4, 1, 600, causal=causal)
    assert_matches_reference(layer, torch.randn(1, 600, 4), backend, documents=torch.arange(600)[None] // 270)
