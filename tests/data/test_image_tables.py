"""Tables that name image files."""

import json

import pytest
import torch

from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data

NAMES = [f"{n:02}.png" for n in range(24)]
LABELS = ["cat"] * 12 + ["dog"] * 12


def lines(cell, header="file,label"):
    return "\n".join([header, *(f"{cell(name)},{label}" for name, label in zip(NAMES, LABELS, strict=True))])


def examples(data):
    return [data.splits[name].examples(range(len(data.splits[name]))) for name in ("train", "val")]


@pytest.fixture
def listed(tmp_path, write_images):
    return write_images(tmp_path / "listed", *(f"images/{name}" for name in NAMES))


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("labels.csv", lines(lambda name: f"images/{name}")),
        ("labels.csv", lines(lambda name: f"./images/{name}", header="")),
        ("labels.csv", lines(lambda name: f"images\\{name}")),
        ("labels.csv", lines(lambda name: name)),
        ("labels.csv", lines(lambda name: name[:2], header="id,breed")),
        ("labels.jsonl", "\n".join(json.dumps({"image": n, "label": c}) for n, c in zip(NAMES, LABELS, strict=True))),
    ],
    ids=["paths", "no header", "backslashes", "names", "stems", "json"],
)
def test_a_table_gives_the_examples_that_class_folders_would(tmp_path, listed, write_images, table, text):
    folders = write_images(tmp_path / "sorted", *(f"{label}/{name}" for name, label in zip(NAMES, LABELS, strict=True)))
    (listed / table).write_text(text)
    data = open_data(listed)
    assert data.kind.name == "images" and data.kind.task.outputs == ("cat", "dog")
    torch.testing.assert_close(examples(data), examples(open_data(folders)), rtol=0, atol=0)
    assert reopen_data(listed, data).fingerprint == data.fingerprint


def test_several_columns_of_numbers_are_targets(listed):
    (listed / "a.csv").write_text("file,x,y\n" + "".join(f"images/{name},{n}.5,-{n}\n" for n, name in enumerate(NAMES)))
    data = open_data(listed / "a.csv", DataOptions(label_column="x,y"))
    task, mean = data.kind.task, data.splits["train"].members.mean()
    assert (task.name, task.outputs, task.target_mean) == ("regression", ("x", "y"), pytest.approx((mean + 0.5, -mean)))


def test_a_missing_image_is_named_or_skipped(listed, refused):
    (listed / "a.csv").write_text(lines(lambda name: f"images/{name}"))
    (listed / "images" / NAMES[3]).unlink()
    refused(lambda: open_data(listed / "a.csv"), NAMES[3], "--skip-bad")
    data = open_data(listed / "a.csv", DataOptions(skip_bad=True))
    assert sum(int((targets == 0).sum()) for _, targets in examples(data)) == 11
    assert any("Skipped 1 " in note for note in data.notes)
