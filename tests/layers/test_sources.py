"""Cross-attention and grouped-query heads."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from cases import assert_matches_reference
from translution import AlphaTranslution, DepthwiseTranslution, Translution, create_mixer, create_model

both = pytest.mark.parametrize("kind", [Translution, AlphaTranslution])


def places(grid, class_token):
    return [None] * class_token + [*itertools.product(*map(range, grid))]


@settings(max_examples=40)
@given(data=st.data(), order=st.sampled_from([{}, {"causal": True}, {"class_token": True}]))
@torch.no_grad()
def test_cross_attention_by_its_formula(data, order):
    rank = data.draw(st.integers(1, 3))
    grid, source_grid = (data.draw(st.lists(st.integers(1, 3), min_size=rank, max_size=rank)) for _ in range(2))
    layer, first = Translution(5, 2, (3,) * rank, head_dim=3, **order).double(), int("class_token" in order)
    here, there = places(grid, first), places(source_grid, first)
    x, source = torch.randn(2, len(here), 5).double(), torch.randn(2, len(there), 5).double()
    shape = data.draw(st.sampled_from([None, (2, len(there)), (2, len(here), len(there))]))
    mask = None if shape is None else torch.rand(shape) < 0.7
    offsets = [d for d in itertools.product(range(-2, 3), repeat=rank) if "causal" not in order or d >= (0,) * rank]

    scores = torch.full((2, 2, len(here), len(there)), -torch.inf).double()
    values = torch.zeros(2, 2, len(here), len(there), 3).double()
    for (i, a), (j, b) in itertools.product(enumerate(here), enumerate(there)):
        if a is None or b is None:
            row = len(offsets) + (b is not None) + 2 * (a is not None)
        elif (offset := tuple(m - n for m, n in zip(a, b, strict=True))) in offsets:
            row = offsets.index(offset)
        else:
            continue
        q, k = (x[:, i] @ layer.q_table[row]).view(2, 2, 3), (source[:, j] @ layer.k_table[row]).view(2, 2, 3)
        scores[:, :, i, j], values[:, :, i, j] = (
            (q * k).sum(-1) / 3**0.5,
            (source[:, j] @ layer.v_table[row]).view(2, 2, 3),
        )
    if mask is not None:
        scores = scores.masked_fill(~(mask[:, None, None] if mask.ndim == 2 else mask[:, None]), -torch.inf)
    weights = scores.softmax(-1).nan_to_num()
    call = {"grid": grid, "source": source, "source_grid": source_grid, "source_mask": mask}
    assert_close(layer(x, **call), layer.out(torch.einsum("bhij,bhijd->bihd", weights, values).flatten(2)))
    assert_close(layer.attention_weights(x, **call), weights)


@both
@pytest.mark.parametrize("options", [{}, {"relative": "v", "rope": True}, {"relative": "q", "kv_heads": 1}])
def test_a_source_that_is_the_input_is_self_attention(kind, options):
    layer, x, mask = kind(8, 2, (3, 4), **options), torch.randn(2, 12, 8), torch.rand(2, 12) < 0.7
    assert_close(layer(x, mask=mask, source=x.clone(), source_mask=mask), layer(x, mask=mask))


@both
@pytest.mark.parametrize(
    "options", [{"sharing": "clip", "radius": 2}, {"max_distance": 3, "relative": "v", "rope": True}]
)
@pytest.mark.parametrize(("tokens", "sources"), [(30, 4), (5, 40), (1200, 1100), (3, 0)])
def test_any_two_lengths(kind, options, tokens, sources):
    layer, x, source = kind(4, 1, 8, **options), torch.randn(1, tokens, 4), torch.randn(1, sources, 4)
    y = layer(x, source=source)
    longest = max(tokens, sources)
    padded = [torch.nn.functional.pad(part, (0, 0, 0, longest - part.shape[1])) for part in (x, source)]
    assert_close(y, layer(padded[0], source=padded[1], source_mask=torch.arange(longest)[None] < sources)[:, :tokens])


@both
def test_gradients_reach_the_source_and_padding_reaches_nothing(kind):
    layer, x = kind(8, 2, (3, 3)).double(), torch.randn(2, 9, 8).double()
    source, mask = torch.randn(2, 4, 8).double().requires_grad_(), torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0]]).bool()
    call = {"source_grid": (2, 2), "source_mask": mask}
    assert torch.autograd.gradcheck(lambda source: layer(x, source=source, **call), source, fast_mode=True)
    assert torch.equal(
        layer(x, source=source.where(mask[..., None], torch.nan), **call), layer(x, source=source, **call)
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"source": torch.ones(2, 5, 8)}, ValueError, r"source has 5 tokens.*pass source_grid="),
        ({"source": torch.ones(2, 4, 7)}, ValueError, "source must have shape"),
        ({"source": torch.ones(1, 4, 8)}, ValueError, "x's batch of 2"),
        ({"source": torch.ones(2, 4, 8).double()}, TypeError, "source must have the layer's dtype"),
        ({"source": torch.ones(2, 6, 8), "source_grid": (2, 3)}, ValueError, "larger than the grid"),
        (
            {"source": torch.ones(2, 4, 8), "source_mask": torch.ones(2, 4)},
            TypeError,
            "source_mask must be a torch.bool",
        ),
        (
            {"source": torch.ones(2, 4, 8), "mask": torch.ones(2, 4, 4).bool()},
            ValueError,
            "source_mask takes the pairs",
        ),
        ({"source_mask": torch.ones(2, 4).bool()}, ValueError, "source is None"),
        ({"sources": torch.ones(2, 4, 8)}, TypeError, "unexpected keyword argument 'sources'"),
    ],
)
def test_a_wrong_source_is_named(call, error, message):
    with pytest.raises(error, match=message):
        Translution(8, 2, (2, 2))(torch.ones(2, 4, 8), **call)


def test_the_depthwise_layer_refuses_a_source():
    with pytest.raises(ValueError, match="takes no source"):
        DepthwiseTranslution(8, 2, 4)(torch.ones(1, 4, 8), source=torch.ones(1, 4, 8))


GROUPED = ["translution", "translution:relative=q", "translution:relative=v", "alpha", "depthwise"]
GROUPED += ["attention:position=rope,taps=2", "attention:position=shaw"]


def with_options(mixer, options):
    return f"{mixer}{',' if ':' in mixer else ':'}{options}"


@pytest.mark.parametrize("mixer", GROUPED)
@pytest.mark.parametrize("masked", [False, True])
def test_grouped_heads_equal_repeated_ones(mixer, masked):
    grouped, plain = (
        create_mixer(name, 10, 4, 9, head_dim=2, causal=True) for name in (with_options(mixer, "kv_heads=2"), mixer)
    )

    def repeated(name, weight):
        """K's and V's 2 heads of 2 channels become 4."""
        if name in ("k_table", "v_table") and mixer != "alpha":
            return weight[..., [0, 1, 0, 1, 2, 3, 2, 3]]
        if name not in ("proj.weight", "conv_weight"):
            return weight
        letters = (
            [c for c in "qkv" if c not in grouped.relative]
            if "translution" in mixer
            else "qkvg"[: 3 + (mixer == "depthwise")]
        )
        parts = (weight if name == "proj.weight" else weight.T).split([{"q": 8, "g": 10}.get(c, 4) for c in letters])
        wide = torch.cat([part if len(part) > 4 else part[[0, 1, 0, 1, 2, 3, 2, 3]] for part in parts])
        return wide if name == "proj.weight" else wide.T

    plain.load_state_dict({name: repeated(name, weight) for name, weight in grouped.state_dict().items()})
    x, mask = torch.randn(2, 9, 10), torch.rand(2, 9) < 0.7 if masked else None
    assert_close(grouped(x, mask=mask), plain(x, mask=mask))
    assert_matches_reference(grouped, x, "native", mask=mask)


@pytest.mark.parametrize("mixer", GROUPED)
@torch.no_grad()
def test_grouped_heads_generate_from_a_cache(mixer):
    model = create_model(
        "gpt-a", mixer=with_options(mixer, "kv_heads=2"), dim=16, depth=2, heads=4, context=8, vocab=11
    )
    ids, cache = torch.randint(11, (2, 8)), model.new_cache()
    assert_close(torch.cat([model(part, cache=cache) for part in ids.split([3, 1, 1, 3], 1)], 1), model(ids))


@pytest.mark.parametrize("mixer", ["translution", "alpha", "depthwise", "attention", "attention:position=shaw"])
def test_none_for_each_axis_is_none(mixer):
    layer, plain = (
        create_mixer(with_options(mixer, "radius=nonexnone"), 8, 2, (2, 3)),
        create_mixer(mixer, 8, 2, (2, 3)),
    )
    assert layer.geometry == plain.geometry and repr(layer) == repr(plain)
