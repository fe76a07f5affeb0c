"""A wrong option or input gets an error that names what was given and what was expected."""

import pytest
import torch

from translution import AlphaTranslution, Translution


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0}, "dim must be at least 1, got 0"),
        ({"heads": 2.0}, "heads must be an integer, got 2.0"),
        ({"heads": 9}, "at most dim=8 unless head_dim is given, got 9"),
        ({"grid": (2, 0)}, "grid must be at least 1, got 0"),
        ({"grid": "2x3"}, "grid must be an integer, got '2x3'"),
        ({"grid": ()}, "at least one axis"),
        ({"causal": "no"}, "True or False, got 'no'"),
        ({"causal": True, "class_token": True}, "set class_token=False"),
        ({"relative": "qq"}, "at most once.*got 'qq'"),
        ({"relative": "qx"}, "got 'qx'"),
        ({"rope": True, "relative": "v", "head_dim": 5}, "even head_dim of at least 4, got 5"),
        ({"sharing": "cyclic"}, "'none', 'clip', 'log', 'wrap', 'absolute', got 'cyclic'"),
        ({"sharing": "log"}, "needs a radius"),
        ({"sharing": "clip", "radius": 0}, "radius must be at least 1, got 0"),
        ({"sharing": "clip", "radius": (1, 2, 3)}, "each of the grid's 2 axes"),
        ({"radius": 2}, "needs sharing='clip' or 'log'"),
        ({"sharing": "wrap", "causal": True}, "use sharing='clip' or 'log'"),
        ({"sharing": "absolute", "max_distance": 1}, "use sharing='none'"),
        ({"max_distance": -1}, "at least 0, got -1"),
        ({"grid": (10**6, 10**6)}, "use sharing='log'"),
        ({"dropout": 1.5}, "from 0 to 1, got 1.5"),
        ({"init": "xavier"}, "'lecun', 'paper', got 'xavier'"),
        ({"backend": "cuda"}, "'auto', 'reference', 'torch', 'native', 'triton', got 'cuda'"),
    ],
)
@pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
def test_options(kind, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kind(**{"dim": 8, "heads": 2, "grid": (2, 3), **options})


def test_the_full_layer_takes_rope_only_without_relative_scores():
    with pytest.raises(ValueError, match="needs relative='v'"):
        Translution(8, 2, 4, rope=True)


def test_tables_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match=r"tables of 261,121 rows need 13\.1 TB.*use sharing='log'"):
        Translution(2048, 16, (256, 256))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"x": torch.zeros(8, 8)}, r"shape \(batch, tokens, 8\), got \(8, 8\)"),
        ({"x": torch.zeros(1, 8, 7)}, r"got \(1, 8, 7\)"),
        ({"x": torch.zeros(1, 8, 8).long()}, "floating-point tensor, got torch.int64"),
        ({"x": torch.zeros(1, 8, 8).double()}, "torch.float32, got torch.float64"),
        ({"x": torch.zeros(1, 8, 8, device="meta")}, "device, cpu, got meta"),
        ({"x": torch.zeros(1, 6, 8)}, r"6 tokens, but the grid \(2, 4\) has 8: pass grid="),
        ({"grid": (4, 2)}, r"\(4, 2\) is larger than the grid \(2, 4\).*'clip'.*'log'.*max_distance"),
        ({"grid": 8}, "must have 2 axes"),
        ({"mask": torch.ones(1, 8)}, "torch.bool tensor.*got torch.float32"),
        ({"mask": torch.ones(8, 8).bool()}, r"shape \(1, 8\) for padding or \(1, 8, 8\) for pairs.*got \(8, 8\)"),
        ({"mask": torch.ones(1, 8, device="meta").bool()}, "mask must be on x's device, cpu, got meta"),
    ],
)
def test_calls(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AlphaTranslution(8, 2, (2, 4))(**{"x": torch.zeros(1, 8, 8), **call})


def test_wrap_refuses_a_smaller_grid():
    with pytest.raises(ValueError, match=r"only the grid it was built for, \(6,\), got \(5,\)"):
        Translution(8, 2, 6, sharing="wrap")(torch.zeros(1, 5, 8))
