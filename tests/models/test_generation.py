import pytest
import torch
from torch.testing import assert_close

from models.tiny import CAUSAL_MIXERS, gpt, ids
from translution.models.families.generation import Sampler


def greedy_by_hand(model, x, steps):
    window = 10**6 if model.any_length else model.config.context
    for _ in range(steps):
        x = torch.cat([x, model(x[:, -window:])[:, -1:].argmax(-1)], 1)
    return x


@pytest.mark.parametrize("mixer", [*CAUSAL_MIXERS, "alpha:rank=2,sharing=absolute"])
@torch.no_grad()
def test_eight_tokens_fed_as_3_2_1_2_give_the_logits_of_one_pass(mixer):
    model, x = gpt(mixer), ids()
    cache = model.new_cache()
    assert_close(torch.cat([model(part, cache=cache) for part in x.split([3, 2, 1, 2], 1)], 1), model(x))


@pytest.mark.parametrize("mixer", CAUSAL_MIXERS)
def test_ten_tokens_follow_a_prompt_of_six_in_a_context_of_eight(mixer):
    model, x = gpt(mixer), ids(6)
    expected = greedy_by_hand(model, x, 10)
    assert expected.shape == (2, 16)
    assert torch.equal(model.generate(x, max_new_tokens=10), expected)
    assert torch.equal(model.generate(x, max_new_tokens=10, cache=False), expected)


@pytest.mark.parametrize(
    "mixer", [m for m in CAUSAL_MIXERS if "sharing" in m or "max_distance" in m or ":position" in m]
)
@torch.no_grad()
def test_cached_logits_equal_one_pass_far_past_the_built_length(mixer):
    model, x = gpt(mixer), ids(40)
    cache = model.new_cache()
    assert model.any_length
    assert_close(torch.cat([model(part, cache=cache) for part in x.split([11, 1, 1, 20, *[1] * 7], 1)], 1), model(x))


@pytest.mark.parametrize("mixer", CAUSAL_MIXERS)
def test_left_padded_prompts_each_continue_as_they_would_alone(mixer):
    model, x = gpt(mixer), ids(5)
    x[0, :2] = -1
    together = model.generate(x, max_new_tokens=8, mask=x >= 0)
    assert torch.equal(together[:1, 2:], model.generate(x[:1, 2:], max_new_tokens=8))
    assert torch.equal(together[1:], model.generate(x[1:], max_new_tokens=8))


def test_the_cache_feeds_each_token_once_until_the_window_slides():
    model, fed = gpt(), []
    model.embedding.register_forward_hook(lambda module, args, output: fed.append(output.shape[1]))
    model.generate(ids(5), max_new_tokens=6)
    assert fed == [5, 1, 1, 1, 8, 8]


def test_a_stream_is_lazy_and_leaves_the_callers_modes_alone():
    model, x = gpt(dropout=0.5), ids(3)
    expected = model.generate(x, max_new_tokens=4)[:, 3:]
    model.train().blocks[0].eval()
    stream = model.stream(x, max_new_tokens=10**12)
    for step in range(4):
        assert torch.equal(next(stream), expected[:, step])
        assert torch.is_grad_enabled() and model.training and not model.blocks[0].training


def test_a_seed_repeats_a_sample_without_touching_the_global_generator():
    model, x = gpt(), ids(3)
    state = torch.get_rng_state()
    first = model.generate(x, temperature=1.0, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, model.generate(x, temperature=1.0, generator=torch.Generator().manual_seed(1)))
    assert torch.equal(first, model.generate(x, temperature=1.0, seed=1, cache=False))
    assert not torch.equal(first, model.generate(x, temperature=1.0, seed=2))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, None, None, [1, 4, 2, 3]),
        (0.5, None, None, [1, 16, 4, 9]),
        (1.0, 2, None, [0, 4, 0, 3]),
        (1.0, 99, 1.0, [1, 4, 2, 3]),
        (1.0, None, 0.75, [0, 4, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 3]),
        (1.0, None, 1e-9, [0, 1, 0, 0]),
        (1e-30, None, None, [0, 1, 0, 0]),
        (0.0, 3, 0.9, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_stated_chances(temperature, top_k, top_p, weights):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20_000, 4)
    tokens = Sampler(temperature, top_k, top_p, 0, None, logits.device)(logits)
    shares, expected = tokens.bincount(minlength=4) / 20_000, torch.tensor(weights) / sum(weights)
    assert_close(shares, expected, atol=0.015, rtol=0)
    assert torch.equal(shares == 0, expected == 0)


def test_a_stopped_row_repeats_the_stop_token_until_all_have_stopped():
    model, x = gpt(), ids(3, batch=4)
    free = model.generate(x, max_new_tokens=200, temperature=5.0, seed=0)[:, 3:]
    ends = (free == 7).int().argmax(1)
    stopped = model.generate(x, max_new_tokens=200, temperature=5.0, seed=0, stop_token=7)[:, 3:]
    assert stopped.shape[1] == ends.max() + 1 and len(set(ends.tolist())) > 1
    for row, end in enumerate(ends):
        assert torch.equal(stopped[row, :end], free[row, :end]) and (stopped[row, end:] == 7).all()


def test_a_prompt_longer_than_the_context_is_returned_whole():
    model, x = gpt(), ids(12).int()
    assert torch.equal(model.generate(x, max_new_tokens=0), x)
    assert torch.equal(model.generate(x, max_new_tokens=2), greedy_by_hand(model, x.long(), 2).int())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be 0"),
        ({"temperature": float("nan")}, "temperature must be 0"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_p": 90}, "top_p must be above 0 and at most 1, got 90"),
        ({"max_new_tokens": -1}, "max_new_tokens must be at least 0"),
        ({"stop_token": 23}, "stop_token must be at most 22"),
        ({"seed": 1, "generator": torch.Generator()}, "both seed and generator"),
        ({"mask": torch.tensor([[True, True], [True, False]])}, "prompt 1 ends in a masked token; pad .* left"),
        ({"mask": torch.ones(2, 2, 2, dtype=torch.bool)}, r"mask must be \(batch, tokens\)"),
    ],
)
def test_mistakes_are_named_before_the_first_token(options, message):
    with pytest.raises(ValueError, match=message):
        gpt().stream(ids(2), **options)


def test_padding_is_refused_where_it_would_change_the_text():
    with pytest.raises(ValueError, match="sharing=absolute"):
        gpt("alpha:sharing=absolute").generate(ids(2, batch=1), mask=torch.tensor([[False, True]]))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_model_trains_on_what_it_has_just_generated(backend):
    model = gpt("alpha:rank=3,rope=true+translution", context=7, backend=backend)
    text = model.generate(ids(7), max_new_tokens=2)
    token = next(model.stream(text))
    (model(text[:, -7:]).square().sum() + model(token[:, None]).sum()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
