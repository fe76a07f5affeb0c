"""An exported file gives `predict`'s answers from values in the user's own units."""

import json

import numpy as np
import onnxruntime
import pytest
import torch

from data.kinds import KINDS, pixels, signal, words
from translution import export, load, predict, train
from translution.inference import exporting

SMALL = {"dim": 8, "depth": 1, "heads": 2, "batch_size": 4, "lr": 0.02, "steps": 3, "quiet": True}


def ids_of(texts):
    return np.array([[*text.encode(), *[-1] * (32 - len(text))] for text in texts])


TEXTS = [words(n, 1 + n % 5) for n in range(7)]
CASES = {
    "class folders": ({"mixer": "depthwise"}, [*map(pixels, range(7))], lambda x: np.float32(x)[:, None]),
    "a table of images": ({"mixer": "alpha"}, [*map(pixels, range(7))], lambda x: np.float32(x)[:, None]),
    "sequences": ({"mixer": "attention"}, [*map(signal, range(7))], np.float32),
    "tagged texts": ({"mixer": "depthwise", "context": 32, "tokenizer": "bytes"}, TEXTS, ids_of),
}


def trained(name, tmp_path, **options):
    train(KINDS[name].write(tmp_path / "data", range(30)), tmp_path / "run", **SMALL, **KINDS[name].options, **options)
    return tmp_path / "run"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * bool(n)) for n, name in enumerate(CASES)]
)
def test_one_file_answers_as_predict_does_at_any_batch_size(name, tmp_path, cli):
    options, inputs, as_array = CASES[name]
    run = trained(name, tmp_path, **options)
    cli("export", run, "--format", "onnx", "--out", tmp_path / "out" / "model.onnx")
    (file,) = (tmp_path / "out").iterdir()
    assert __file__.partition("tests")[0].encode() not in file.read_bytes()
    session = onnxruntime.InferenceSession(file.read_bytes())
    metadata = session.get_modelmeta().custom_metadata_map
    names = json.loads(metadata.get("classes") or metadata["targets"])
    answers = [
        a.get("values") or a.get("probabilities") or {entry["class"]: entry["probability"] for entry in a["top"]}
        for a in predict(run, inputs, top=2)
    ]
    for count in (1, 7):
        found = session.run(None, {session.get_inputs()[0].name: as_array(inputs[:count])})[-1]
        np.testing.assert_allclose(found, [[answer[name] for name in names] for answer in answers[:count]], 1e-4)


@pytest.mark.slow
def test_a_language_model_gives_its_logits(tmp_path):
    run = trained("documents", tmp_path, tokenizer="bytes", ngrams=101)
    assert export(run, tmp_path / "a.onnx")["tokenizer"] == "bytes"
    ids = torch.randint(256, (3, 8))
    (found,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"ids": ids.numpy()})
    np.testing.assert_allclose(found, load(run)(ids).detach(), atol=1e-5)


@pytest.mark.slow
def test_a_file_that_disagrees_is_not_written(tmp_path, monkeypatch):
    forward = exporting._Whole.forward
    monkeypatch.setattr(
        exporting._Whole, "forward", lambda self, x: forward(self, x + 50 * torch.compiler.is_exporting())
    )
    with pytest.raises(ValueError, match="differs from PyTorch"):
        export(trained("images", tmp_path, mixer="attention"), tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()


def test_what_cannot_be_exported_is_one_line_and_replaces_nothing(tmp_path, cli):
    run = trained("atoms", tmp_path)
    assert "use translution.predict" in cli("export", run, status=1).err
    assert "is no .onnx file" in cli("export", run, "--out", run / "model.safetensors", status=1).err


def test_an_export_that_cannot_fit_is_refused_before_it_starts(tmp_path):
    with pytest.raises(MemoryError, match="fewer tokens or depthwise"):
        export(trained("texts", tmp_path, context=100_000, mixer="alpha:sharing=clip,radius=1"), tmp_path / "a.onnx")
