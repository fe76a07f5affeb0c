"""Runs of format version 1, stopped halfway. Every later release must open them, read their data alike, and finish."""

import json
import shutil
from pathlib import Path

import pytest

from training import tiny
from translution.training.evaluation import evaluate
from translution.training.folder import read_log, read_run
from translution.training.inference import predict
from translution.training.loop import train

STORED = Path(__file__).parent / "stored_v1"
# Data that new runs read otherwise, with the figures that the release which stored each run gave for it.
READINGS = json.loads((STORED / "readings/expected.json").read_bytes())
OPTIONS = {"mixer": "alpha:rank=1", "dim": 4, "depth": 1, "heads": 1, "patch_size": 4, "batch_size": 3, "lr": 0.03}


def test_the_stored_run_is_read():
    assert read_run(STORED / "run")["parameters"] == 419
    assert [record["step"] for record in read_log(STORED / "run")] == [1, 2, 2, 3]
    assert evaluate(STORED / "run", STORED / "stripes.npz")["loss"] == pytest.approx(0.984902, rel=1e-4)


def test_the_stored_run_finishes_as_it_would_have_even_with_an_option_added_since(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    record = read_run(run)
    del record["options"]["clip"]
    (run / "run.json").write_text(json.dumps(record))
    result = train(STORED / "stripes.npz", run, **OPTIONS, steps=6, resume=True, quiet=True)
    assert result["loss"] == pytest.approx(0.921151, rel=1e-4)


@pytest.mark.parametrize("name", READINGS)
def test_a_stored_run_reads_its_data_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "readings", tmp_path / "readings"))
    Path("long.txt").write_bytes(b"ab cab\n" * 40000)
    data, options, evaluated, predicted, finished = READINGS[name].values()

    def assert_scores(metrics, expected):
        assert {key: metrics[key] for key in expected} == tiny.close_to(expected, 1e-5)

    assert_scores(evaluate(name, data), evaluated)
    if predicted:
        found = [prediction.likeliest()[0] for prediction in predict(name, [data])]
        assert found[:3] == [(label, pytest.approx(chance, rel=1e-5)) for label, chance in predicted]
    assert_scores(train(data, name, **options, resume=True, quiet=True), finished)
    for weights in (name, f"{name}/best"):
        assert_scores(evaluate(weights, data), finished)
