"""Sequences of vectors in .npz files."""

import numpy as np
import pytest

from data.reading import batch_of
from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data


def signals(count=20, steps=30):
    """(examples, steps, 3), with channels of very different scales, and `n` steps of padding in example `n`."""
    values = np.random.default_rng(0).normal([0, 1e6, -5], [1e-3, 2, 50], (count, steps, 3))
    values[np.arange(steps) >= steps - np.arange(count)[:, None]] = np.nan
    return values


@pytest.fixture
def opened(tmp_path):
    def call(values, layout="NTC"):
        labels = np.arange(len(values)) % 2
        np.savez(tmp_path / "a.npz", x_train=values, y_train=labels, x_val=values, y_val=labels)
        return open_data(tmp_path / "a.npz", DataOptions(layout=layout))

    return call


@pytest.mark.parametrize("layout", ["NTC", "NCT"])
def test_each_channel_is_standardised_and_nothing_is_cropped(opened, tmp_path, layout):
    values = signals()
    stored = values if layout == "NTC" else values.swapaxes(1, 2)
    data = opened(stored, layout)
    expected = ((values - np.nanmean(values, (0, 1))) / np.nanstd(values, (0, 1))).swapaxes(1, 2)
    np.testing.assert_allclose(data.splits["train"].examples(range(20))[0], expected, atol=1e-5)
    np.save(tmp_path / "new.npy", stored)
    np.testing.assert_allclose(batch_of(tmp_path / "new.npy", data.kind), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(100, 512, 6), (300, 256, 3)])
def test_long_narrow_examples_ask_for_the_layout(opened, refused, shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    refused(lambda: opened(values, None), "--layout NTC")
    assert opened(values).splits["train"].examples([0])[0].shape == (1, shape[2], shape[1])
    assert not any("Cropping" in note for note in opened(values, "NHW").notes)


def test_padding_without_a_layout_asks_for_it(opened, refused):
    refused(lambda: opened(signals(steps=6, count=5), None), "NaN", "--layout NTC")


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [((2, 4), np.nan, "step 4"), ((2, 27, 1), np.nan, "channel 1"), ((2, 0), np.inf, "inf"), (2, np.nan, "only NaN")],
)
def test_a_gap_is_no_padding(opened, refused, place, value, cause):
    values = signals()
    values[place] = value
    refused(lambda: opened(values), "example 2", cause)


def test_other_data_may_be_shorter_but_not_longer(opened, tmp_path, refused):
    run = opened(signals())
    opened(signals(steps=25))
    assert reopen_data(tmp_path, run).split().examples([0])[0][0, 0].isnan().sum() == 5
    opened(signals(steps=31))
    refused(lambda: reopen_data(tmp_path, run), "31 steps", "nothing is cropped")
