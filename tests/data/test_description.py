import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from translution.data.description import load_description, save_description
from translution.data.inputs import read_inputs

STORED = Path(__file__).parent / "stored"


def test_stored_image_description(tmp_path):
    description = load_description(STORED / "images-v1")
    assert description.task.classes == ("cat", "犬")
    np.save(tmp_path / "white.npy", np.full((20, 30), 255, np.uint8))
    expected = torch.tensor([2.0, 3.0, 1.0]).view(1, 3, 1, 1).expand(1, 3, 8, 12)
    torch.testing.assert_close(read_inputs(tmp_path / "white.npy", description), expected)


def test_stored_text_description():
    description = load_description(STORED / "text-v1")
    assert description.model_options() == {"context": 16, "vocab": 3}
    assert description.tokenizer.encode("ab a") == [1, 2, 0, 1]


@pytest.mark.parametrize("name", ["images-v1", "text-v1", "masked-v1", "labelled-v1"])
def test_saving_writes_the_stored_format(tmp_path, name):
    description = load_description(STORED / name)
    save_description(description, tmp_path)
    assert load_description(tmp_path) == description
    assert {file.name: json.loads(file.read_bytes()) for file in tmp_path.iterdir()} == {
        file.name: json.loads(file.read_bytes()) for file in (STORED / name).iterdir()
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "version 3"),
        ({"format": "other"}, "format"),
        ({"kind": "sound"}, "sound"),
        ({"surprise": 1}, "surprise"),
        ({"std": [0, 0, 0]}, "std"),
        ({"canvas": "moving"}, "moving"),
    ],
)
def test_foreign_descriptions_are_refused(tmp_path, refused, change, cause):
    stored = json.loads((STORED / "images-v1" / "data.json").read_bytes())
    (tmp_path / "data.json").write_text(json.dumps(stored | change))
    refused(lambda: load_description(tmp_path), "data.json", cause)


def test_missing_truncated_and_swapped_files_are_refused(tmp_path, refused):
    refused(lambda: load_description(tmp_path), "no data.json")
    run = shutil.copytree(STORED / "text-v1", tmp_path / "run")
    (run / "tokenizer.json").write_text((run / "tokenizer.json").read_text().replace('"b"', '"c"'))
    refused(lambda: load_description(run), "tokenizer.json", "not the tokenizer")
    (run / "data.json").write_text('{"format": "transl')
    refused(lambda: load_description(run), "data.json")
