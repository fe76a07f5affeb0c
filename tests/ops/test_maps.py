"""The kernels of a pyramid, against PyTorch's operators in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from translution.ops.fused.loss import weighted_cross_entropy
from translution.ops.maps.batch_norm import EPS, normalise
from translution.ops.maps.convolution import convolve
from translution.ops.maps.max_pool import max_pool


def assert_same_with_gradients(function, definition, inputs, tolerance):
    found = []
    for run, own in ((function, inputs), (definition, [x.double() for x in inputs])):
        y = run(*(own := [x.clone().requires_grad_() for x in own]))
        above = torch.linspace(-1, 2, y.numel()).view(y.shape).sin().to(inputs[0].dtype)
        found.append([y, *torch.autograd.grad(y, own, above.to(y.dtype))])
    for actual, expected in zip(*found, strict=True):
        assert (actual - expected).norm() <= tolerance * (expected.norm() + 1)


def check_convolution(batch, height, width, inputs, outputs):
    def definition(x, weight):
        return F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)

    operands = torch.randn(batch, height, width, inputs), torch.randn(outputs, 3, 3, inputs)
    assert_same_with_gradients(lambda *own: convolve(*own, 2), definition, operands, 1e-5)


def check_norm_and_pool(batch, height, width, channels, dtype):
    def definition(x, residual, weight, bias):
        rows = x.flatten(0, 2)
        return F.gelu((x - rows.mean(0)) / (rows.var(0, correction=0) + EPS).sqrt() * weight + bias) + residual

    x, residual = torch.randn(2, batch + 4, height, width, channels).to(dtype)
    mean, variance, exact = torch.zeros(channels), torch.zeros(channels), dtype == torch.float32
    x = x + 100 * exact  # a large mean must not cancel the variance
    operands = x, residual, *torch.randn(2, channels)
    tolerance = 1e-4 if exact else 2e-2
    assert_same_with_gradients(lambda *own: normalise(*own, mean, variance, 0.2), definition, operands, tolerance)
    torch.testing.assert_close(mean, 0.2 * x.float().mean((0, 1, 2)))
    torch.testing.assert_close(variance, 0.2 * x.float().var((0, 1, 2)))

    def pooled(x):
        return F.max_pool2d(x.permute(0, 3, 1, 2), 2, ceil_mode=True).permute(0, 2, 3, 1)

    assert_same_with_gradients(lambda x: max_pool(x, 2), pooled, [residual.round()], 0)  # with ties


def check_weighted_loss(rows, classes, dtype):
    targets, weights = torch.randint(-1, classes, (rows,)), torch.rand(classes)

    def definition(logits):
        return F.cross_entropy(logits, targets, weights.double(), ignore_index=-1, reduction="sum")

    logits, tolerance = 5 * torch.randn(rows, classes, dtype=dtype), 1e-2 if dtype == torch.bfloat16 else 1e-5
    assert_same_with_gradients(lambda x: weighted_cross_entropy(x, targets, weights), definition, [logits], tolerance)


SIDE, CHANNELS = st.integers(1, 13), st.integers(1, 70)


@settings(max_examples=30)
@given(st.integers(1, 9), SIDE, SIDE, CHANNELS, CHANNELS)
def test_convolution(batch, height, width, inputs, outputs):
    check_convolution(batch, height, width, inputs, outputs)


@settings(max_examples=30)
@given(st.integers(1, 9), SIDE, SIDE, CHANNELS, st.sampled_from([torch.float32, torch.bfloat16]))
def test_batch_norm_and_max_pool(batch, height, width, channels, dtype):
    check_norm_and_pool(batch, height, width, channels, dtype)


@settings(max_examples=30)
@given(st.integers(1, 99), CHANNELS, st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
def test_the_weighted_loss(rows, classes, dtype):
    check_weighted_loss(rows, classes, dtype)


@pytest.mark.parametrize("place", range(4))
def test_pooling_keeps_a_nan(place):
    x = torch.randn(4).index_fill(0, torch.tensor(place), torch.nan)
    assert max_pool(x.view(1, 2, 2, 1), 2).isnan().all()
