import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from translution.ops.fused import loss, products
from translution.ops.fused.linear import ACTIVATIONS, linear, mlp
from translution.ops.fused.norm import layer_norm

TOLERANCE = {torch.float32: 5e-6, torch.bfloat16: 1.5e-2}
DTYPES = pytest.mark.parametrize("dtype", TOLERANCE)


def assert_near(found, expected, tolerance):
    assert found.shape == expected.shape
    assert (found.double() - expected).abs().max() <= tolerance * expected.abs().max()


def assert_follows(fused, definition, inputs, dtype):
    """The result and every gradient, under autocast to `dtype`, against the definition in float64."""
    narrow, wide = (
        [None if x is None else x.to(own, copy=True).requires_grad_() for x in inputs]
        for own in (torch.float32, torch.float64)
    )
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        found = fused(*narrow)
    expected = definition(*wide)
    assert found.dtype == (dtype if found.ndim else torch.float32)
    upstream = torch.randn(found.shape).bfloat16()
    found.backward(upstream.to(found.dtype)), expected.backward(upstream.double())
    assert_near(found, expected, TOLERANCE[dtype])
    for ours, theirs in zip(narrow, wide, strict=True):
        if ours is not None:
            assert_near(ours.grad, theirs.grad, TOLERANCE[dtype])


def in_layout(shape, layout):
    *batch, rows, columns = shape
    if layout == "transposed":
        return torch.randn(*batch, columns, rows).mT
    return torch.randn(*batch, rows, 2 * columns + 3)[..., 1 :: 1 + (layout == "spread")][..., :columns]


SIZES = st.integers(1, 140)
LAYOUTS = st.sampled_from(["plain", "transposed", "spread"])


@settings(max_examples=60)
@given(st.sampled_from([(), (1,), (4,)]), SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.sampled_from([None, "row", "out"]))
@example((), 203, 1100, 300, "transposed", "transposed", "out")
@example((), 50, 37, 1100, "transposed", "plain", "out")
@example((), 600, 37, 20, "plain", "transposed", "row")
@example((2,), 7, 70, 1100, "plain", "plain", "row")
def test_own_products(instruction_set, threads, batch, rows, columns, steps, first, second, base):
    left, right = in_layout((*batch, rows, steps), first), in_layout((*batch, steps, columns), second)
    start, results = torch.randn(*batch, rows, columns) if base == "out" else torch.randn(columns), []
    for count in (1, 3, 4):
        threads(count)
        room = torch.full((*batch, rows + 1, columns + 2), math.nan)
        out = room[..., :rows, :columns]
        added = out.copy_(start) if base == "out" else base and start
        results.append(products.own_multiply(left, right, added, 0.5, -2, False, out))
        assert room.isnan().sum() == room.numel() - out.numel()
    expected = 0.5 * left.double() @ right.double() - 2 * start * bool(base)
    for found in results:
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5 * steps**0.5)


@pytest.mark.parametrize("shape", [(1, 5, 9), (3, 50, 20), (1, 300, 600), (4, 64, 64)])
def test_own_symmetric_products(shape, instruction_set, threads):
    threads(3)
    x = torch.randn(shape)
    found = products.own_multiply(x, x.mT, None, 1, 1, True, torch.full((*shape[:2], shape[1]), math.nan))
    assert_near(found, x.double() @ x.double().mT, 2e-6)


@DTYPES
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_linear(dtype, own, biased, instruction_set, monkeypatch):
    monkeypatch.setattr(products, "own_is_faster", lambda: own)
    inputs = torch.randn(3, 70, 45)[:, 1:], torch.randn(67, 45), torch.randn(67) if biased else None
    assert_follows(linear, F.linear, inputs, dtype)


@DTYPES
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_mlp(dtype, name, instruction_set, threads, monkeypatch):
    threads(3)
    monkeypatch.setattr(products, "has_bfloat16", lambda device: True)  # the route of a processor that has it
    inputs = torch.randn(3, 91, 20), torch.randn(67, 20) / 2, torch.randn(67), torch.randn(9, 67), None

    def definition(x, up, up_bias, down, down_bias):
        return F.linear(ACTIVATIONS[name](F.linear(x, up, up_bias)), down, down_bias)

    assert_follows(lambda *tensors: mlp(*tensors, name), definition, inputs, dtype)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_hold_far_out_and_pass_on_nan(name, instruction_set):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e9, 1e9, 0, math.nan])])[:, None].requires_grad_()
    one, wide = torch.ones(1, 1), x.detach().double().requires_grad_()
    found, expected = mlp(x, one, None, one, None, name), ACTIVATIONS[name](wide)
    found.sum().backward(), expected.sum().backward()
    torch.testing.assert_close(
        [found, x.grad], [expected.float(), wide.grad.float()], rtol=1e-6, atol=1e-6, equal_nan=True
    )


@DTYPES
@pytest.mark.parametrize(("width", "affine"), [(3, 2), (37, 2), (64, 1), (50, 0)])
def test_layer_norm(dtype, width, affine, instruction_set, threads):
    threads(3)
    inputs = (
        torch.randn(200, 3, width).transpose(0, 1) + 2,
        *[torch.randn(width) if n < affine else None for n in (0, 1)],
    )
    assert_follows(
        lambda *tensors: layer_norm(*tensors, 1e-2, dtype),
        lambda x, *own: F.layer_norm(x, [width], *own, 1e-2),
        inputs,
        dtype,
    )


@DTYPES
@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("vocab", [3, 515])
def test_the_loss_in_chunks(dtype, kernel, vocab, instruction_set, threads, monkeypatch):
    threads(3)
    monkeypatch.setattr(loss, "FEWEST_ROWS", 40), monkeypatch.setattr(loss, "CPU_LOGITS", 1)
    if not kernel:  # as on a GPU
        monkeypatch.setattr(loss.native, "takes", lambda *_: False)
    targets = torch.randint(vocab, (3, 31)).masked_fill(torch.rand(3, 31) < 0.2, -100)
    assert_follows(
        lambda x, weight: loss.linear_cross_entropy(x, weight, targets),
        lambda x, weight: F.cross_entropy(F.linear(x, weight).flatten(0, 1), targets.flatten(), reduction="sum"),
        (torch.randn(3, 31, 20), torch.randn(vocab, 20) / 4),
        dtype,
    )


def test_the_loss_is_exact_for_huge_logits_and_shows_nan():
    weight, targets = torch.tensor([[1e4], [-1e4], [0]]), torch.tensor([1, 0])
    assert loss.linear_cross_entropy(torch.ones(2, 1), weight, targets) == 2e4
    for bad in (math.nan, math.inf):
        assert not loss.linear_cross_entropy(
            torch.ones(2, 1), weight.index_fill(0, torch.tensor(2), bad), targets
        ).isfinite()


@pytest.mark.parametrize(
    ("targets", "message"), [([3], "outside the vocabulary"), ([1, 1], "int64 of"), ([1.0], "int64")]
)
def test_bad_targets_are_refused(targets, message):
    with pytest.raises(ValueError, match=message):
        loss.linear_cross_entropy(torch.ones(1, 2), torch.ones(3, 2), torch.tensor(targets))


def test_second_derivatives_are_the_definitions():
    x, weight, targets = torch.randn(5, 4, requires_grad=True), torch.randn(6, 4), torch.randint(6, (5,))

    def curvature(total):
        return torch.autograd.grad(torch.autograd.grad(total, x, create_graph=True)[0].square().sum(), x)

    normed = layer_norm(x, None, None, 1e-5, torch.float32)
    found = curvature(loss.linear_cross_entropy(linear(normed, weight[:4]), weight, targets))
    expected = curvature(F.cross_entropy(F.layer_norm(x, [4]) @ weight[:4].T @ weight.T, targets, reduction="sum"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
