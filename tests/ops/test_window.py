"""The kernels for window sums and for plain attention, against float64 stock PyTorch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import assert_agrees, assert_matches_reference, kernels_run, results
from translution import DepthwiseTranslution, create_mixer

MIXERS = ["depthwise", "attention:position=rope,taps=3", "attention:position=rope", "attention"]


@settings(max_examples=40)
@given(data=st.data(), order=st.sampled_from([{}, {"causal": True}, {"class_token": True}]))
def test_random_layers(instruction_set, data, order):
    rank = data.draw(st.integers(1, 3))
    grid = data.draw(st.lists(st.integers(1, (70, 9, 4)[rank - 1]), min_size=rank, max_size=rank))
    radius = data.draw(st.lists(st.integers(0, (5, 2, 1)[rank - 1]), min_size=rank, max_size=rank))
    heads, head_dim = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 2, 7, 13, 24, 32, 48, 70]))
    layer = DepthwiseTranslution(6, heads, grid, radius=radius, head_dim=head_dim, **order)
    x = torch.randn(data.draw(st.integers(1, 3)), layer.geometry.tokens(grid), 6)
    queries = data.draw(st.sampled_from([None, None, (0, 1), (x.shape[1] // 2, x.shape[1])]))
    assert_matches_reference(layer, x, "native", queries=queries)


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize(("grid", "causal"), [((401,), True), ((50, 7), False)])
def test_tiles_and_threads(instruction_set, threads, mixer, grid, causal):
    layer = create_mixer(mixer, 8, 3, grid, head_dim=20, causal=causal, class_token=not causal)
    x = torch.randn(1, layer.geometry.tokens(grid), 8)
    expected = results(layer, x, "reference", torch.float64)
    for count in (1, 3):
        threads(count)
        first = results(layer, x, "native")
        assert_agrees(first, expected, 2e-5)
        torch.use_deterministic_algorithms(True)  # this also fills new tensors with NaN
        try:
            assert_agrees(results(layer, x, "native"), first, 0)
        finally:
            torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_extreme_scores_and_nan(instruction_set, causal):
    layer, x = create_mixer("attention", 8, 2, 30, causal=causal), 30 * torch.randn(4, 30, 8)
    assert_agrees(results(layer, x, "native"), results(layer, x, "reference", torch.float64), 1e-3)
    x[0, 0, 0] = torch.nan
    y = layer(x)
    assert y[0].isnan().all() and y[1:].isfinite().all()


def test_rope_stays_exact_far_along_a_sequence():
    layer = create_mixer("attention:position=rope,max_distance=2", 4, 1, 8, causal=True)
    x = torch.randn(1, 20, 4)
    torch.testing.assert_close(layer(x.repeat(1, 1000, 1))[:, -10:], layer(x)[:, -10:])


@pytest.mark.parametrize(
    ("mixer", "calls"), [("depthwise", (4, 2)), (MIXERS[1], (2, 2)), (MIXERS[2], (2, 2)), ("attention", (0, 2))]
)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_which_kernels_run(mixer, calls, backend, threads):
    threads(1)
    with kernels_run() as ran:
        results(create_mixer(mixer, 8, 2, (3, 3), class_token=True), torch.randn(2, 10, 8), backend)
    assert (ran.count("window"), ran.count("attention")) == (calls if backend == "auto" else (0, 0))


def test_a_weight_of_another_shape_is_refused():
    layer = DepthwiseTranslution(8, 2, 6)
    layer.near_weight.data = torch.zeros(2, 8)
    with pytest.raises(ValueError, match=r"must have shape \(7, 8\), got \(2, 8\)"):
        layer(torch.randn(1, 6, 8))
