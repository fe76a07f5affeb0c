import pytest
from hypothesis import given
from hypothesis import strategies as st

from translution import list_mixers
from translution.layers.registry import describe_mixers, resolve_mixers


def test_the_registry_lists_its_names():
    assert {"alpha", "attention", "translution"} <= set(list_mixers())


def test_values_take_their_options_types():
    (spec,) = resolve_mixers(" alpha: rank=4, rope=True, sharing=clipxnone, radius=2xnone, max_distance=3 ", 1)
    given = {"rank": 4, "rope": True, "sharing": ("clip", "none"), "radius": (2, None), "max_distance": 3}
    assert spec.options.items() >= given.items()
    assert spec.options["relative"] == "qkv"


def test_a_hybrid_string_equals_its_list():
    specs = resolve_mixers("translution*2+attention:position=rope*4", 6)
    assert specs == resolve_mixers(["translution"] * 2 + ["attention:position=rope"] * 4, 6)
    assert describe_mixers(specs) == "translution*2+attention:position=rope*4"


ONE = st.sampled_from(["alpha", "alpha:rank=3", "attention:position=none", "translution:sharing=log,radius=2x4"])


@given(st.lists(ONE, min_size=1, max_size=6))
def test_a_description_parses_back(mixers):
    specs = resolve_mixers(mixers, len(mixers))
    assert resolve_mixers(describe_mixers(specs), len(mixers)) == specs
    assert resolve_mixers([str(spec) for spec in specs], len(mixers)) == specs


@given(st.text("alph:=,*+x rnk02-", max_size=20))
def test_any_text_parses_or_is_a_value_error(text):
    try:
        specs = resolve_mixers("alpha" + text, 2)
    except ValueError as error:
        assert "mixer" in str(error)
    else:
        assert len(specs) == 2


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        ("alfa", "unknown mixer 'alfa'; expected one of alpha, amlp, attention"),
        ("alpha:rnk=2", "no option 'rnk'; expected one of rank"),
        ("alpha:causal=false", "causal is set by the model"),
        ("alpha:rank=two", "rank=two: expected a whole number"),
        ("alpha:rope=1", "expected true or false"),
        ("alpha:radius=2,4", "a per-axis value is 2x4"),
        ("alpha:rank=2,rank=3", "given twice"),
        ("alpha*0", "number of blocks"),
        ("alpha*999999999", "limit of 1024 blocks"),
        ("alpha+", "lacks a name"),
        ("alpha*2+attention", "names 3 block.* the depth is 6"),
        (["alpha"], "names 1 block.* the depth is 6"),
        ([], "empty list"),
    ],
)
def test_mistakes_are_named(mixer, message):
    with pytest.raises(ValueError, match=message):
        resolve_mixers(mixer, 6)
