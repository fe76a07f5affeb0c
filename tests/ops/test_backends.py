"""The portable and the native backend, and the far field, against the float64 reference."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import assert_agrees, assert_matches_reference, every_job, layers, results, values_by
from translution import AlphaTranslution, Translution
from translution.geometry import Geometry, Pairs, Region, plan_pairs
from translution.geometry import pairs as blocks
from translution.ops import kernel, library
from translution.ops.pairs import native, planning, portable
from translution.ops.relative import definition, dense, operator
from translution.ops.relative.definition import Problem


@pytest.fixture
def every_row_far(monkeypatch):
    monkeypatch.setattr(planning, "_CPU_CALL_COST", -1e12)
    monkeypatch.setattr(planning, "_checked", planning._checked.__wrapped__)


@settings(max_examples=100)
@given(case=layers())
def test_native(instruction_set, case):
    layer, x, call = case
    assert_matches_reference(layer, x, "native", **call)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "dim", "batch"),
    [
        (Translution, 100, 3),
        (Translution, 100, 48),
        (Translution, 70, 131),
        (AlphaTranslution, 24, 53),
        (AlphaTranslution, 24, 32),
    ],
)
def test_native_threads_and_sample_blocks(instruction_set, threads, count, kind, dim, batch):
    layer, x = kind(dim, 3, (2, 3), class_token=True), torch.randn(batch, 7, dim)
    expected = results(layer, x, "reference", torch.float64)
    threads(count)
    first = results(layer, x, "native")
    assert_agrees(first, expected, 2e-5)
    assert_agrees(results(layer, x, "native"), first, 0)


@settings(max_examples=60)
@given(case=layers(batches=(1, 2)), count=st.integers(1, 2))
def test_native_with_few_queries(instruction_set, case, count):
    layer, x, call = case
    assert_matches_reference(layer, x, "native", queries=(max(x.shape[1] - count, 0), x.shape[1]), **call)


@settings(max_examples=60)
@given(case=layers(batches=(1, 3, 8)), last=st.booleans())
def test_one_query_without_gradients(instruction_set, case, last):
    layer, x, call = case
    query = x.shape[1] - 1 if last else 0
    with torch.no_grad():
        actual = layer(x, queries=(query, query + 1), **call)
    expected = results(layer, x, "reference", torch.float64, **call)["y"][:, query : query + 1]
    assert_agrees({"y": actual}, {"y": expected}, 2e-5)


@pytest.mark.parametrize("relative", ["qkv", "kv", "qv"])
def test_alpha_step_on_threads(instruction_set, threads, relative):
    threads(3)
    layer, x = AlphaTranslution(40, 2, 150, causal=True, relative=relative), torch.randn(2, 150, 40)
    mask = torch.rand(2, 150) < torch.tensor([[0.7], [0.0]])
    with torch.no_grad():
        torch.testing.assert_close(layer(x, mask=mask, queries=(149, 150)), layer(x, mask=mask)[:, 149:])


def test_native_with_few_queries_on_threads(instruction_set, threads):
    threads(3)
    assert_matches_reference(Translution(50, 2, 90, causal=True), torch.randn(2, 90, 50), "native", queries=(88, 90))


@settings(max_examples=40)
@given(
    tokens=st.integers(8, 100),
    head_dim=st.sampled_from([1, 7, 16, 24, 64, 70]),
    mask_shape=st.sampled_from([None, "keys", "pairs", "causal"]),
    spread=st.sampled_from([1, 40]),
)
def test_dense_branch(instruction_set, tokens, head_dim, mask_shape, spread):
    queries, geometry = tokens - 3, Geometry.create(tokens)
    everything = torch.ones(queries, tokens, dtype=torch.bool)
    masks = {"keys": torch.rand(2, 1, 1, tokens) < 0.5, "pairs": torch.rand(2, 1, queries, tokens) < 0.1}
    allowed = {**masks, "causal": everything.tril(-1)}.get(mask_shape)
    pairs = Pairs(geometry, Region((tokens,), (3, tokens), ((0, tokens),)), allowed)
    inputs = *torch.randn(2, tokens, 3, 3, head_dim).permute(2, 0, 3, 1, 4), *torch.randn(3, 2, tokens, 6)
    inputs += (torch.randn(3, geometry.rows, 6, 6) * (spread / 6) ** 0.5,)
    upstream = torch.randn(2, 3 * head_dim, queries).mT, torch.randn(2, queries, 6)

    def run(attend, dtype):
        q, k, v, xq, xk, xv, tables = leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        outputs = attend(Problem(pairs, 3, 0.3, q[:, :, 3:], k, v, xq[:, 3:], xk, xv, *tables))[:2]
        return dict(enumerate([*outputs, *torch.autograd.grad(outputs, leaves, [x.to(dtype) for x in upstream])]))

    assert_agrees(run(dense.attend, torch.float32), run(definition.attend, torch.float64), 5e-5)


@pytest.mark.parametrize(
    ("dim", "head_dim", "batch", "relative"),
    [(64, 16, 1, "qkv"), (70, 18, 3, "kv"), (100, 50, 16, "qkv"), (98, 22, 131, "qkv"), (65, 32, 5, "qkv")],
)
def test_bfloat16_products(products, threads, dim, head_dim, batch, relative):
    """With whole numbers nothing is rounded, so the result is exact whichever instructions run."""
    threads(3)
    geometry = Geometry.create((3, 3), class_token=True)
    plan, out = plan_pairs(geometry, geometry.all_pairs((3, 3))), 2 * head_dim

    def draw(*shape):
        return torch.randint(-1, 2, shape).float() * (torch.rand(shape) < 0.5)

    tq, tk = draw(2, geometry.rows, dim, out)
    tq = tq if "q" in relative else None
    inputs = draw(batch, 10, out if tq is None else dim), draw(batch, 10, dim), draw(batch, 2, 10, 10)
    inputs += (draw(batch, 10, out),)

    def run(backend, dtype):
        xq, xk, weights, grad = (x.to(dtype) for x in inputs)
        return every_job(backend, plan, 2, weights, xq, xk, grad, tq, tk)

    for found, expected in zip(run(native, torch.bfloat16), run(portable, torch.float32), strict=True):
        assert torch.equal(found, expected)


def test_bfloat16_instructions_run_where_they_are_fast(products):
    """They round the table, which the float32 ones do not."""
    geometry, x, table = Geometry.create(9), torch.ones(4, 9, 64).bfloat16(), torch.ones(17, 64, 64)
    table[:, :32], table[:, 32:] = 1 + 2**-10, -1
    found = values_by(native, plan_pairs(geometry, geometry.all_pairs((9,))), x[:, None, :, :9].contiguous(), x, table)
    assert found.unique().tolist() == [0 if library.kernels().bfloat16_products() else 9 / 32]


@pytest.mark.parametrize("budget", [0, 100_000, native.MOST_KEPT])
@pytest.mark.parametrize(("batch", "relative"), [(3, "qkv"), (16, "qkv"), (131, "qkv"), (5, "kv"), (5, "qv")])
def test_kept_projections_at_any_budget_and_threads(instruction_set, threads, monkeypatch, budget, batch, relative):
    monkeypatch.setattr(native, "MOST_KEPT", budget)
    monkeypatch.setattr(native, "NARROWEST", 1)
    layer, x = Translution(40, 2, (2, 3), class_token=True, relative=relative), torch.randn(batch, 7, 40)
    expected = results(layer, x, "reference", torch.float64)
    threads(3)
    layer.register_full_backward_pre_hook(lambda *_: threads(2))
    assert_agrees(results(layer, x, "native"), expected, 2e-5)


def test_kept_projections_stay_within_their_budget(monkeypatch):
    def saved_bytes(budget):
        monkeypatch.setattr(native, "MOST_KEPT", budget)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            Translution(96, 2, 9)(torch.randn(40, 9, 96))
        return sum(sizes)

    assert saved_bytes(768_000) - saved_bytes(0) == 768_000
    assert saved_bytes(2**30) - saved_bytes(0) == 40 * 81 * 2 * 96 * 4


@pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
def test_fused_nodes_survive_checkpointing_and_refuse_a_second_derivative(kind):
    layer, x = kind(96, 2, 9), torch.randn(4, 9, 96, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x)[0], expected)
    with pytest.raises(RuntimeError, match="reference"):
        expected.sum().backward()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_nan_stays_in_its_sample(backend):
    layer, x = AlphaTranslution(8, 2, (3, 3), backend=backend), torch.randn(5, 9, 8)
    expected = results(layer, x)
    x[2] = torch.nan
    actual = results(layer, x)
    for name in ("y", "x"):
        torch.testing.assert_close(actual[name][[0, 1, 3, 4]], expected[name][[0, 1, 3, 4]])


@pytest.mark.parametrize("budget", [300, portable.CPU_BUDGET])
@settings(max_examples=60)
@given(case=layers(batches=(1, 2, 5)))
def test_portable(monkeypatch, budget, case):
    monkeypatch.setattr(portable, "CPU_BUDGET", budget)
    layer, x, call = case
    assert_matches_reference(layer, x, "torch", **call)


@pytest.mark.parametrize("backend", ["native", "torch"])
@settings(max_examples=80)
@given(case=layers(batches=(1, 3), modes=("clip", "log")))
def test_far_field(every_row_far, backend, case):
    layer, x, call = case
    assert_matches_reference(layer, x, backend, **call)


@pytest.mark.parametrize("options", [{"sharing": "clip"}, {"sharing": "log", "causal": True}])
def test_far_field_beside_a_band(options):
    layer = Translution(48, 2, 300, radius=2, **options)
    assert_matches_reference(layer, torch.randn(1, 300, 48), "native")


@settings(max_examples=80)
@given(case=layers(batches=(1, 3)))
def test_query_blocks_equal_one_block(case):
    layer, x, call = case
    expected = results(layer, x, "reference", torch.float64, **call)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"UNBLOCKED_TOKENS": 3, "SMALLEST_BLOCK": 1, "LARGEST_BLOCK": 4}.items():
            patch.setattr(blocks, name, value)
        patch.setattr(operator, "UNBLOCKED_TOKENS", 6)
        patch.setattr(operator, "PIECE", 5)
        assert_agrees(results(layer, x, "native", torch.float64, **call), expected, 1e-11)


@pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
def test_training_follows_the_reference(kind):
    def losses(backend):
        torch.manual_seed(0)
        layer, x = kind(12, 2, (3, 3), class_token=True, backend=backend), torch.randn(4, 10, 12)
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
        for _ in range(20):
            optimizer.zero_grad()
            loss = (layer(x) - x.roll(1, 1)).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses("reference"))
    assert expected[-1] < 0.8 * expected[0]
    assert list(losses("native")) == pytest.approx(expected, rel=1e-4)


def test_without_kernels_auto_warns_once_and_native_raises(monkeypatch):
    monkeypatch.setattr(library, "unsupported", lambda device, dtype: "no compiler here")
    kernel.warn_once.cache_clear()
    layer, x = Translution(4, 2, 3), torch.randn(2, 3, 4)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert_matches_reference(layer, x, "auto")
    assert ["no compiler here" in str(warning.message) for warning in seen] == [True]
    with pytest.raises(RuntimeError, match="backend='native' cannot run: no compiler here"):
        results(layer, x, "native")
