"""Runs of both earlier releases, stopped halfway. Later ones must open them, read their data alike, and finish."""

import json
import shutil
from pathlib import Path

import pytest

from training import tiny
from translution import predict
from translution.inference.evaluation import evaluate
from translution.runs.folder import read_log, read_run
from translution.training.loop import train

STORED = Path(__file__).parent / "stored_v1"
# Data that new runs read otherwise, with the figures that the release which stored each run gave for it.
READINGS = json.loads((STORED / "readings/expected.json").read_bytes())
SECOND = Path(__file__).parent / "stored_v2"
SECOND_READINGS = json.loads((SECOND / "expected.json").read_bytes())
OPTIONS = {"mixer": "alpha:rank=1", "dim": 4, "depth": 1, "heads": 1, "patch_size": 4, "batch_size": 3, "lr": 0.03}


def test_the_stored_run_is_read():
    assert read_run(STORED / "run")["parameters"] == 419
    assert [record["step"] for record in read_log(STORED / "run")] == [1, 2, 2, 3]
    assert evaluate(STORED / "run", STORED / "stripes.npz")["loss"] == pytest.approx(0.984902, rel=1e-4)


def test_the_stored_run_finishes_as_it_would_have_even_with_an_option_added_since(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    record = json.loads((run / "run.json").read_bytes())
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
        found = [(answer["class"], answer["probability"]) for answer in predict(name, data)]
        assert found[:3] == [(label, pytest.approx(chance, rel=1e-5)) for label, chance in predicted]
    assert_scores(train(data, name, **options, resume=True, quiet=True), finished)
    for weights in (name, f"{name}/best", f"{name}/last"):
        assert_scores(evaluate(weights, data), finished)


@pytest.mark.parametrize("name", SECOND_READINGS)
def test_a_run_of_the_second_release_scores_predicts_and_finishes_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "runs"))
    data, options, evaluated, predicted, finished = SECOND_READINGS[name].values()

    def assert_scores(run, expected):
        metrics = evaluate(run, data)
        assert {key: metrics[key] for key in expected} == tiny.close_to(expected, 1e-5)

    assert_scores(name, evaluated)
    if predicted:
        answers = predict(name, data, top=2)[:3]
        firsts = [a.get("value") or min(a["top"], key=lambda entry: entry["class"])["probability"] for a in answers]
        assert firsts == pytest.approx(predicted, rel=1e-5)
    with pytest.raises(ValueError, match="--seed was 0, now 1"):
        train(data, name, **options, seed=1, resume=True, quiet=True)
    result = train(data, name, **options, resume=True, quiet=True)
    assert_scores(f"{name}/last", finished)
    assert_scores(name, {"loss": result["loss"]})
    assert train(data, name, **options, resume=True, quiet=True) == result


@pytest.mark.parametrize("name", ["cropped", "forces", "steps"])
def test_a_run_that_starts_from_an_earlier_releases_keeps_its_cut_and_its_answers(name, tmp_path):
    data = SECOND / SECOND_READINGS[name]["data"]
    result = train(data, tmp_path, init=SECOND / name, steps=1, lr=0, quiet=True)
    assert result == evaluate(tmp_path, data) == tiny.close_to(evaluate(SECOND / name, data), 1e-6)
