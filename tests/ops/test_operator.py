"""`relative_attention`: which path runs, and the far field against the definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import assert_agrees, assert_matches_reference, results
from translution import AlphaTranslution, Translution, create_mixer
from translution.geometry import Geometry
from translution.interop.branch import Branch
from translution.ops.relative import attention, definition, dense, far_field, pairwise, step


@pytest.fixture
def ran(monkeypatch, threads):
    """The names of the paths as they run."""
    names = []
    threads(1)
    paths = {"attention": attention, "definition": definition, "dense kernel": dense, "far field": far_field}
    for name, path in {**paths, "pairwise": pairwise, "decoding step": step}.items():
        monkeypatch.setattr(path, "attend", lambda problem, n=name, run=path.attend: names.append(n) or run(problem))
    return names


@pytest.mark.parametrize(
    ("mixer", "tokens", "path"),
    [
        ("attention:position=rope", 20, "attention"),
        ("depthwise", 20, "attention"),
        ("translution", 20, "pairwise"),
        ("alpha", 20, "dense kernel"),
        ("alpha:kv_heads=1,rope=true", 20, "dense kernel"),
        ("alpha:backend=torch", 20, "pairwise"),
        ("alpha:backend=reference", 20, "definition"),
        ("alpha", 1, "decoding step"),
        ("alpha:kv_heads=1", 1, "decoding step"),
        ("alpha:sharing=clip,radius=4", 300, "far field"),
        ("translution:sharing=clip,radius=16", 300, "far field"),
        ("translution:sharing=log,radius=2,backend=torch", 300, "far field"),
        ("alpha:sharing=clip,radius=64", 300, "dense kernel"),
        ("translution:sharing=clip,radius=4,max_distance=9", 300, "pairwise"),
    ],
)
@torch.no_grad()
def test_the_path_that_runs(ran, mixer, tokens, path):
    create_mixer(mixer, 8, 2, 20, causal=True)(torch.randn(2, tokens, 8))
    assert ran == [path]


@pytest.mark.parametrize(("queries", "path"), [(300, "far field"), (20, "dense kernel"), (1, "decoding step")])
@torch.no_grad()
def test_a_converted_models_branch_takes_the_same_paths(ran, queries, path):
    geometry = Geometry.create(8, causal=True, sharing="clip", radius=3)
    branch = Branch(6, 4, 5, geometry, rank=2, relative="qkv", backend="auto").to_empty(device="cpu")
    for weight in branch.parameters():
        weight.normal_(std=0.3)
    x, q, (k, v) = torch.randn(2, 300, 6), torch.randn(2, 4, 300, 5), torch.randn(2, 2, 2, 300, 5)
    held = []

    def remember(*new):
        held.append(new)
        return [torch.cat(parts, 2) for parts in zip(*held, strict=True)]

    branch.backend, options = "reference", {"scale": 0.4, "causal": True}
    expected, old = branch(x, q, k, v, **options)[0], 300 - queries
    if old:
        branch(x[:, :old], *(part[:, :, :old] for part in (q, k, v)), **options, remember=remember)
    branch.backend = "auto"
    found = branch(x[:, old:], *(part[:, :, old:] for part in (q, k, v)), **options, remember=remember)[0]
    torch.testing.assert_close(found, expected[:, old:])
    assert ran[-1] == path


@pytest.mark.parametrize("backend", ["native", "torch"])
@settings(max_examples=50)
@given(data=st.data(), alpha=st.booleans(), relative=st.sampled_from(["qkv", "qkv", "kv", "qv", "qk", "v"]))
def test_the_far_field_equals_the_definition(ran, monkeypatch, backend, data, alpha, relative):
    for name, value in {"FEWEST_TOKENS": 0, "TOKENS_PER_OFFSET": 1, "SMALLEST_CHUNK": 4}.items():
        monkeypatch.setattr(far_field, name, value)
    options = {"sharing": data.draw(st.sampled_from(["clip", "log"])), "radius": data.draw(st.integers(1, 6))}
    options |= {"kv_heads": data.draw(st.sampled_from([1, 2])), "rope": alpha and data.draw(st.booleans())}
    kind = AlphaTranslution if alpha else Translution
    layer = kind(6, 2, data.draw(st.integers(1, 12)), head_dim=4, causal=True, relative=relative, **options)
    tokens = layer.geometry.axes[0].shared_from + data.draw(st.integers(1, 20))
    share = data.draw(st.sampled_from([None, 0.8, 0.2]))
    mask = None if share is None else torch.rand(3, tokens) < torch.tensor([[share], [share], [0]])
    assert_matches_reference(layer, torch.randn(3, tokens, 6), backend, mask=mask)
    assert ran[-2:] == ["far field"] * 2


@pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
class TestFarField:
    @pytest.fixture
    def layer(self, kind):
        return kind(8, 2, 8, causal=True, sharing="clip", radius=5)

    def test_scores_that_lie_far_apart(self, layer):
        x = 20 * torch.randn(1, 300, 8, dtype=torch.float64)
        assert_agrees(results(layer, x), results(layer, x, "reference"), 1e-9)

    def test_nothing_reads_the_future(self, layer):
        x = torch.randn(1, 300, 8)
        for place in (3, 16, 200):
            changed = torch.cat([x[:, :place], torch.randn(1, 300 - place, 8)], 1)
            assert torch.equal(layer(changed)[:, :place], layer(x)[:, :place])

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_half_precision_and_autocast(self, layer, dtype):
        x, mask = torch.randn(2, 300, 8).to(dtype), torch.arange(300) >= torch.tensor([[0], [40]])
        expected = results(layer.to(dtype), x, "reference", torch.float64, mask=mask)
        assert_agrees(results(layer, x, mask=mask), expected, 8 * torch.finfo(dtype).eps)
        with torch.autocast("cpu", dtype):
            y = layer.float()(x.float(), mask=mask)
        assert y.dtype == dtype
        assert_agrees({"y": y}, {"y": expected["y"]}, 8 * torch.finfo(dtype).eps)

    def test_it_compiles_as_one_graph(self, layer):
        torch.compiler.reset()
        x = torch.randn(1, 1100, 8, requires_grad=True)
        found, expected = torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)), atol=1e-4, rtol=1e-4)
