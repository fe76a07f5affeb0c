"""The layers against the paper: its formulas as loops, and its two special cases."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from torch.nn.functional import conv2d, scaled_dot_product_attention

from cases import SUBSETS, geometries
from translution import AlphaTranslution, Translution
from translution.geometry import Geometry
from translution.ops.pairs.planning import locate
from translution.ops.relative.pairwise import pair_values

BACKENDS = ["reference", "torch", "native"]


def by_loops(layer, x):
    """One sample through a layer on a 2 × 3 grid with a class token. Returns the output and the weights."""
    places, heads, alpha = [None, *itertools.product(range(2), range(3))], layer.heads, hasattr(layer, "rank")
    names = "qkv" if alpha else [letter for letter in "qkv" if letter not in layer.relative]
    dense = dict(zip(names, layer.proj(x).chunk(len(names), 1), strict=True)) if names else {}
    narrow = "qk" * bool({"q", "k"} & set(layer.relative)) + "v" * ("v" in layer.relative)
    low = dict(zip(narrow, layer.down(x).chunk(len(narrow), 1), strict=True)) if alpha and narrow else {}

    def vector(letter, i, j):
        a, b, token = places[i], places[j], i if letter == "q" else j
        row = (a[0] - b[0] + 1) * 5 + a[1] - b[1] + 2 if a and b else 15 if i == j else 16 if b else 17
        if letter not in layer.relative:
            return (low if alpha else dense)[letter][token].view(heads, -1)
        return ((low[letter] if alpha else x)[token] @ getattr(layer, f"{letter}_table")[row]).view(heads, -1)

    outputs, maps = [], []
    for i in range(7):
        branches = [(dense["q"][i] * dense["k"]).view(7, heads, -1).sum(2)] if alpha else []
        if not alpha or "q" in low:
            branches.append(torch.stack([(vector("q", i, j) * vector("k", i, j)).sum(1) for j in range(7)]))
        a = (sum(branches) / len(branches) / layer.head_dim**0.5).softmax(0)[..., None]
        branches = [(a * dense["v"].view(7, heads, -1)).sum(0).flatten()] if alpha else []
        if not alpha or "v" in low:
            mixed = sum(a[j] * vector("v", i, j) for j in range(7)).flatten()
            branches.append(layer.up(mixed) if alpha else mixed)
        outputs.append(layer.out(sum(branches) / len(branches)))
        maps.append(a[..., 0].T)
    return torch.stack(outputs), torch.stack(maps, 1)


@pytest.mark.parametrize("relative", SUBSETS)
@pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
def test_formulas(kind, relative):
    layer = kind(6, 2, (2, 3), head_dim=4, class_token=True, relative=relative, dtype=torch.float64)
    x = torch.randn(1, 7, 6, dtype=torch.float64)
    y, weights = by_loops(layer, x[0])
    torch.testing.assert_close(layer(x)[0], y)
    torch.testing.assert_close(layer.attention_weights(x)[0], weights)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_equal_rows_give_attention(backend, causal):
    layer, x = Translution(12, 3, (3, 4), causal=causal, backend=backend), torch.randn(2, 12, 12)
    tables = layer.q_table, layer.k_table, layer.v_table
    for table in tables:
        table.data[:] = table.data[0].clone()
    q, k, v = ((x @ table[0]).view(2, 12, 3, 4).transpose(1, 2) for table in tables)
    expected = scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)
    torch.testing.assert_close(layer(x), layer.out(expected))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_fixed_weights_in_a_window_give_convolution(backend):
    geometry, image, table = Geometry.create((4, 5)), torch.randn(2, 3, 4, 5), torch.randn(7, 9, 3, 6)
    places = torch.cartesian_prod(torch.arange(4), torch.arange(5))
    weights = ((places[:, None] - places).abs().amax(2) <= 1).float().expand(2, 2, 20, 20)
    y = pair_values(
        weights, image.flatten(2).mT, table.flatten(0, 1), *locate(geometry, geometry.all_pairs((4, 5))), backend
    )
    kernel = table[2:5, 3:6].flip(0, 1).permute(3, 2, 0, 1)
    torch.testing.assert_close(y, conv2d(image, kernel, padding=1).flatten(2).mT)


@pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
@settings(max_examples=40)
@given(case=geometries(modes=("none", "clip", "log", "wrap")))
def test_sharing_equals_copied_rows(kind, case):
    options, grid = case
    shared = kind(4, 2, **options)
    plain = kind(4, 2, grid, causal=options["causal"], class_token=options["class_token"])
    pairs = (*plain.geometry.all_pairs(grid).tokens("cpu"), grid)
    attends = shared.geometry.attends(*pairs)
    source = torch.zeros(plain.geometry.rows, dtype=torch.long)
    source[plain.geometry.row(*pairs)[attends]] = shared.geometry.row(*pairs)[attends]
    plain.load_state_dict({name: x[source] if "table" in name else x for name, x in shared.state_dict().items()})
    x = torch.randn(2, len(attends), 4)
    torch.testing.assert_close(shared(x, grid=grid), plain(x, mask=attends.expand(2, -1, -1)))


@pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
def test_wrap_commutes_with_circular_shifts(kind):
    layer, x = kind(6, 2, (4, 5), sharing="wrap", max_distance=1), torch.randn(2, 4, 5, 6)
    moved = layer(x.roll((1, 3), (1, 2)).flatten(1, 2)).view_as(x)
    torch.testing.assert_close(moved, layer(x.flatten(1, 2)).view_as(x).roll((1, 3), (1, 2)))


def test_a_smaller_grid_is_the_built_one_with_the_rest_masked():
    layer, x = Translution(6, 2, (3, 4)), torch.randn(2, 12, 6)
    inside = torch.zeros(3, 4, dtype=torch.bool)
    inside[1:, :3] = True
    inside = inside.flatten()
    torch.testing.assert_close(layer(x[:, inside], grid=(2, 3)), layer(x, mask=inside.expand(2, -1))[:, inside])


def test_state_dict_is_pinned():
    def shapes(layer):
        return {name: tuple(x.shape) for name, x in layer.state_dict().items()}

    out = {"out.weight": (10, 6), "out.bias": (10,)}
    full = Translution(10, 2, (2, 3), head_dim=3, class_token=True, relative="kv")
    assert shapes(full) == {"k_table": (18, 10, 6), "v_table": (18, 10, 6), "proj.weight": (6, 10), **out}
    assert shapes(AlphaTranslution(10, 2, 7, head_dim=3, rank=4, causal=True)) == {
        **{f"{letter}_table": (7, 8, 8) for letter in "qkv"},
        **{"proj.weight": (18, 10), "down.weight": (24, 10), "up.weight": (6, 8), **out},
    }


@pytest.mark.parametrize(("init", "variance"), [("lecun", 1 / 32), ("paper", 1 / (3 * 32 * 16))])
def test_initialisation(init, variance):
    assert Translution(32, 2, 20, head_dim=8, init=init).k_table.var().item() == pytest.approx(variance, rel=0.03)
