import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from data.reading import batch_of
from translution.data.pipeline import open_data
from translution.runs.data import load_fitted, load_kind, save_fitted

STORED = Path(__file__).parent / "stored"


def test_stored_images(tmp_path):
    kind = load_kind(STORED / "images-v1")
    assert kind.task.classes == ("cat", "犬")
    expected = torch.tensor([2.0, 3.0, 1.0]).view(1, 3, 1, 1).expand(1, 3, 8, 12)
    torch.testing.assert_close(batch_of(np.full((20, 30), 255, np.uint8), kind), expected)


def test_stored_text():
    kind = load_kind(STORED / "text-v1")
    assert kind.model_options() == {"context": 16, "vocab": 3}
    assert kind.tokenizer.encode("ab a") == [1, 2, 0, 1]


@pytest.mark.parametrize("name", ["images-v1", "text-v1", "masked-v1", "labelled-v1"])
def test_a_migrated_file_is_saved_in_the_current_version_and_loses_nothing(tmp_path, name):
    save_fitted(before := load_fitted(STORED / name), tmp_path)
    after = load_fitted(tmp_path)
    assert (after.kind, after.cut.stored(), after.cut.seed) == (before.kind, before.cut.stored(), before.cut.seed)
    assert json.loads((tmp_path / "data.json").read_bytes())["version"] == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "version 4"),
        ({"format": "other"}, "format"),
        ({"kind": "sound"}, "sound"),
        ({"surprise": 1}, "surprise"),
        ({"std": [0, 0, 0]}, "std"),
        ({"canvas": "moving"}, "moving"),
        ({"image_size": "large"}, "image_size"),
    ],
)
def test_foreign_files_are_refused(tmp_path, refused, change, cause):
    stored = json.loads((STORED / "images-v1" / "data.json").read_bytes())
    (tmp_path / "data.json").write_text(json.dumps(stored | change))
    refused(lambda: load_kind(tmp_path), "data.json", cause)


def test_missing_truncated_and_swapped_files_are_refused(tmp_path, refused):
    refused(lambda: load_kind(tmp_path), "no data.json")
    run = shutil.copytree(STORED / "text-v1", tmp_path / "run")
    (run / "tokenizer.json").write_text((run / "tokenizer.json").read_text().replace('"b"', '"c"'))
    refused(lambda: load_kind(run), "tokenizer.json", "not the tokenizer")
    (run / "data.json").write_text('{"format": "transl')
    refused(lambda: load_kind(run), "data.json")


def test_without_its_cut_a_run_predicts_but_does_not_guess_what_it_trained_on(tmp_path, refused, write_images):
    data = open_data(write_images(tmp_path / "photos", *(f"{name}/{n}.png" for name in "ab" for n in range(4))))
    save_fitted(data, tmp_path)
    (tmp_path / "cut.safetensors").unlink()
    assert load_kind(tmp_path) == data.kind
    refused(lambda: load_fitted(tmp_path), "cut.safetensors", "missing")
