"""The two primitives as custom ops: derivatives, registration, and the checks in front of the C++."""

import dataclasses

import pytest
import torch

from cases import values_by
from translution.geometry import Geometry, plan_pairs
from translution.ops.pairs import native
from translution.ops.relative.pairwise import pair_scores, pair_values

GEOMETRY = Geometry.create((2, 2), class_token=True)
REGION, FLAT = GEOMETRY.all_pairs((2, 2)), [2, 2, 0, 5, 0, 5]


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def score_inputs(relative="qk"):
    xq, xk = (rand(2, 5, 3 if letter in relative else 4) for letter in "qk")
    return xq, xk, *(rand(12, 3, 4) if letter in relative else None for letter in "qk")


def value_inputs():
    return rand(2, 2, 5, 5), rand(2, 5, 3), rand(12, 3, 4)


@pytest.mark.parametrize("backend", ["native", "torch"])
class TestEachBackend:
    @pytest.mark.parametrize("relative", ["qk", "q", "k"])
    def test_scores(self, backend, relative):
        inputs = score_inputs(relative)
        assert torch.autograd.gradcheck(lambda *x: pair_scores(*x, 2, GEOMETRY.text, FLAT, backend), inputs)
        torch.library.opcheck(torch.ops.translution.pair_scores, (*inputs, 2, GEOMETRY.text, FLAT, backend))

    def test_values(self, backend):
        inputs = value_inputs()
        assert torch.autograd.gradcheck(lambda *x: pair_values(*x, GEOMETRY.text, FLAT, backend), inputs)
        torch.library.opcheck(torch.ops.translution.pair_values, (*inputs, GEOMETRY.text, FLAT, backend))

    def test_backward_ops(self, backend):
        for op, inputs, more in [
            (torch.ops.translution.pair_scores_backward, (rand(2, 2, 5, 5), *score_inputs()), [2]),
            (torch.ops.translution.pair_values_backward, (rand(2, 5, 4), *value_inputs()), []),
        ]:
            torch.library.opcheck(op, (*(x.detach() for x in inputs), *more, GEOMETRY.text, FLAT, backend))

    def test_strided_inputs(self, backend):
        inputs = [x.mT.contiguous().mT for x in value_inputs()]
        expected = pair_values(*(x.contiguous() for x in inputs), GEOMETRY.text, FLAT, "torch")
        torch.testing.assert_close(pair_values(*inputs, GEOMETRY.text, FLAT, backend), expected)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, rand(2, 4, 3), r"queries must have shape \(2, 5, 3\), got \(2, 4, 3\)"),
        (1, rand(1, 5, 3), r"queries must have shape \(1, 5, 3\), got \(2, 5, 3\)"),
        (0, rand(2, 5, 3).float(), "must be torch.float64, got torch.float32"),
        (2, rand(11, 3, 4), r"shape \(12, 3, 4\), got \(11, 3, 4\)"),
        (2, rand(12, 3), r"a table of \(rows, in, out\)"),
        (3, rand(12, 3, 2), r"shape \(12, 3, 4\), got \(12, 3, 2\)"),
        (3, rand(12, 3, 4).long(), "got torch.int64"),
        (3, None, r"keys must have shape \(2, 5, 4\)"),
        (4, 3, "heads must divide the table's 4 outputs, got 3"),
        (4, 0, "heads must divide"),
        (6, [2, 2, 1, 6, 0, 5], "a region must be"),
        (6, [2, 2, -1, 4, 0, 5], "a region must be"),
        (6, [4, 1, 0, 5, 0, 5], "larger than the grid"),
    ],
)
def test_scores_refuse_bad_inputs(index, value, message):
    arguments = [*score_inputs(), 2, GEOMETRY.text, FLAT, "native"]
    arguments[index] = value
    with pytest.raises((ValueError, TypeError), match=message):
        torch.ops.translution.pair_scores(*arguments)


@pytest.mark.parametrize("index", range(4))
def test_values_backward_refuses_a_short_tensor(index):
    arguments = [rand(2, 5, 4), *value_inputs()]
    arguments[index] = arguments[index][:1]
    with pytest.raises(ValueError, match="must have shape"):
        torch.ops.translution.pair_values_backward(*arguments, GEOMETRY.text, FLAT, "native")


@pytest.mark.parametrize(("column", "value"), [(0, 12), (0, 0), (1, 5), (1, -1), (2, 5), (3, 9), (3, 0)])
def test_kernels_refuse_a_plan_out_of_bounds(column, value):
    plan = plan_pairs(GEOMETRY, REGION)
    runs = plan.runs.copy()
    runs[-1, column] = value
    with pytest.raises(ValueError, match="plan does not fit"):
        values_by(native, dataclasses.replace(plan, runs=runs), *value_inputs())
