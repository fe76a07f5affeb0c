"""Any change to the data changes its fingerprint, which is what `--resume` compares."""

import numpy as np
import pytest
from PIL import Image

from translution.data.options import DataOptions
from translution.data.pipeline import open_data


def picture(folder, changed):
    for number, name in enumerate(("a/0", "a/1", "b/0", "b/1")):
        (folder / name).parent.mkdir(exist_ok=True)
        values = np.full((64, 64), 9 + number, np.uint8)
        values[32, 32] = changed and name == "b/0"  # in the middle of a file that keeps its size
        Image.fromarray(values).save(folder / f"{name}.bmp")


def array(folder, changed):
    values = np.zeros((3000, 32, 32), np.uint8)
    values[:, 0, 0], values[1234, 5, 6] = np.arange(3000) % 99, changed
    np.savez(folder / "a.npz", x=values, y=np.arange(3000) % 2)


def target(folder, changed):
    np.savez(folder / "a.npz", x=np.arange(1280).reshape(20, 8, 8), y=np.arange(20) / 7 + 1e-9 * changed)


def text_past_the_context(folder, changed):
    (folder / "a.csv").write_text("".join(f"{'word ' * 50}{n + changed},{n % 2}\n" for n in range(20)))


def class_name(folder, changed):
    (folder / "a.csv").write_text("".join(f"text {n},{'ab'[n % 2] * (1 + changed)}\n" for n in range(20)))


def tokens(folder, changed):
    ids = np.arange(3_000_000).astype("<u2") % 100
    ids[1_234_567] += changed
    ids.tofile(folder / "train.bin")
    return DataOptions(tokenizer="ids:200")


@pytest.mark.parametrize("write", [picture, array, target, text_past_the_context, class_name, tokens])
@pytest.mark.parametrize("remembered", [False, True])
def test_the_least_change_shows(tmp_path, monkeypatch, write, remembered):
    if remembered:
        monkeypatch.setattr("translution.data.cache.REMEMBERED_BYTES", 0)
    prints = [open_data(tmp_path, write(tmp_path, changed) or DataOptions()).fingerprint for changed in (0, 1, 0)]
    assert prints[0] == prints[2] != prints[1]
