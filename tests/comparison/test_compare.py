"""`compare`: fair terms, resuming, and one mixer's failure."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest

from training import tiny
from translution import compare, evaluate, list_mixers, load, train
from translution.cli import main
from translution.comparison import matching, running, trials
from translution.comparison.results import read_results
from translution.comparison.table import as_markdown
from translution.training import loop

pytestmark = pytest.mark.usefixtures("untimed")

BASE = {key: value for key, value in tiny.IMAGES.items() if key != "mixer"}
SMALL = BASE | {"mixers": ["attention", "alpha:rank=2"], "seeds": 2}
STORED = Path(__file__).parent / "stored_v1"


@pytest.fixture
def data(tmp_path):
    return tiny.write_arrays(tmp_path / "stripes.npz")


def scores(results):
    return {entry["name"]: [(run["val"], run.get("test")) for run in entry["runs"]] for entry in results["entries"]}


def test_each_run_is_that_of_train_and_is_scored_on_the_test_split(data, tmp_path):
    results = compare(data, tmp_path / "out", **SMALL)
    assert (results["split"], results["metric"]) == ("test", "accuracy")
    for entry in results["entries"]:
        assert [run["seed"] for run in entry["runs"]] == [0, 1]
        train(data, tmp_path / "alone", **BASE, mixer=entry["name"], seed=1, overwrite=True)
        tiny.assert_same_weights(tmp_path / "alone", tmp_path / "out" / entry["runs"][1]["folder"])
        assert entry["runs"][1]["test"] == tiny.close_to(evaluate(tmp_path / "alone", data, split="test"), 1e-5)
    assert read_results(tmp_path / "out" / "results.json") == json.loads(json.dumps(results))


def test_mixers_see_the_same_batches(data, tmp_path, monkeypatch):
    seen, real = [], loop.compute_gradient
    monkeypatch.setattr(loop, "compute_gradient", lambda *a, **k: seen.append(a[1].tolist()) or real(*a, **k))
    compare(data, tmp_path / "out", **SMALL, flip=True, dropout=0.1)
    assert len(seen) == 24 and seen[:12] == seen[12:] and seen[:6] != seen[6:12]


def test_the_rate_is_chosen_on_validation_data_and_one_that_diverges_is_passed_over(data, tmp_path):
    options = SMALL | {"mixers": ["gmlp"], "steps": 40, "rates": [1e-7, 2e-2, 1e30], "search_share": 0.5}
    (entry,) = compare(data, tmp_path / "out", **options)["entries"]
    assert entry["rate"] == 2e-2 and entry["search"][2]["val"] is None and entry["status"] == "done"
    assert len(list((tmp_path / "out" / "runs" / "gmlp").glob("*-steps20-seed0"))) == 3


def test_matching_parameters(data, tmp_path):
    options = SMALL | {"mixers": ["translution", "attention", "lightconv", "gmlp"], "dim": 16, "seeds": 1}
    first, *others = compare(data, tmp_path / "out", **options, match="parameters")["entries"]
    for entry, tolerance in zip(others, (0.005, 0.005, 0.1), strict=True):  # gMLP has no MLP to make up the rest
        assert entry["parameters"] == pytest.approx(first["parameters"], rel=tolerance) and entry["dim"] > 16
        assert load(tmp_path / "out" / entry["runs"][0]["folder"]).count_parameters() == entry["parameters"]


def test_matching_time_gives_a_faster_mixer_more_steps(data, tmp_path):
    assert [entry["steps"] for entry in compare(data, tmp_path / "out", **SMALL, match="time")["entries"]] == [6, 18]


def test_an_interrupted_comparison_resumes_to_the_same_result(data, tmp_path, monkeypatch):
    whole = compare(data, tmp_path / "whole", **SMALL)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "seed_dropout", tiny.signal_at(3, signal.SIGTERM))
        compare(data, tmp_path / "out", **SMALL)
    assert {entry["status"] for entry in read_results(tmp_path / "out" / "results.json")["entries"]} == {"waiting"}
    with pytest.raises(FileExistsError, match="--resume"):
        compare(data, tmp_path / "out", **SMALL)
    with pytest.raises(ValueError, match=r"changed options.*steps"):
        compare(data, tmp_path / "out", **SMALL | {"steps": 7}, resume=True)
    assert scores(compare(data, tmp_path / "out", **SMALL, resume=True)) == scores(whole)


def test_more_mixers_and_seeds_join_a_comparison_whose_runs_were_deleted(data, tmp_path):
    first = scores(compare(data, tmp_path / "out", **SMALL))
    shutil.rmtree(tmp_path / "out" / "runs")
    later = scores(
        compare(data, tmp_path / "out", **SMALL | {"mixers": ["fnet", "attention"], "seeds": 3}, resume=True)
    )
    assert {name: len(runs) for name, runs in later.items()} == {"attention": 3, "alpha:rank=2": 2, "fnet": 3}
    assert later["attention"][:2] == first["attention"] and len(list(tmp_path.glob("out/runs/*/*"))) == 4


def test_one_mixers_failure_loses_no_other(data, tmp_path, monkeypatch, capsys):
    def fit(data, out, options):
        if options.architecture.mixer == "fnet":
            raise RuntimeError("out of luck")
        return loop.fit(data, out, options)

    command = ["compare", str(data), "--out", str(tmp_path / "out"), *tiny.flags(BASE), "--seeds", "1"]
    command += ["--mixers", "fnet", "lightconv:taps=0", "attention"]
    with monkeypatch.context() as patch:
        patch.setattr(trials, "fit", fit)
        assert main(command) == 1
    shown = capsys.readouterr()
    assert "fnet failed: out of luck" in shown.err and "taps must be" in shown.err and "| attention" in shown.out
    with open(tmp_path / "out" / "results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["failed", "failed", "done"] and rows[2]["test_accuracy"]
    main([*command, "--resume"])
    assert [e["status"] for e in read_results(tmp_path / "out" / "results.json")["entries"]] == [
        "done",
        "failed",
        "done",
    ]


def test_all_means_every_mixer_that_suits_the_task(data, tmp_path, monkeypatch):
    monkeypatch.setattr(running._Comparison, "run", lambda self: self.results.update(names=list(self.entries)))
    text = tiny.write_text(tmp_path / "a.txt")
    assert sorted(compare(data, tmp_path / "a", mixers=["all"], quiet=True)["names"]) == list_mixers()
    causal = compare(text, tmp_path / "b", mixers=["all"], quiet=True)["names"]
    assert "performer" in causal and "fnet" not in causal


def test_each_mixer_is_fine_tuned_from_its_own_pre_training(tmp_path):
    options = {"mixers": ["attention", "dilatedconv"], "seeds": 1, "steps": 2, "quiet": True}
    sizes = {"model": "encoder-a", "dim": 8, "depth": 1, "heads": 2, "context": 16}
    compare(tiny.write_text(tmp_path / "a.txt"), tmp_path / "base", **options, **sizes)
    tuned = compare(tiny.write_reviews(tmp_path / "a.csv"), tmp_path / "tuned", **options, init=tmp_path / "base")
    assert [(entry["mixer"], entry["status"]) for entry in tuned["entries"]] == [(m, "done") for m in options["mixers"]]
    assert tuned["split"] == "val" and "AUC" in as_markdown(tuned)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixers": ["attention", "alfa"]}, "unknown mixer 'alfa'"),
        ({"mixer": "alpha"}, "--mixers"),
        ({"mixers": "alpha"}, "must be a list"),
        ({"rates": [-1]}, "0 or more"),
        ({"seeds": 0}, "seeds"),
        ({"match": "flops"}, "flops"),
        ({"full_scale": True}, "--study"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(data, tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(data, tmp_path / "out", **SMALL | options)
    assert not (tmp_path / "out").exists()


def test_a_stored_comparison_of_version_1_takes_another_seed(tmp_path):
    out, data = shutil.copytree(STORED, tmp_path / "out"), STORED.parents[1] / "training" / "stored_v1" / "stripes.npz"
    (before,) = read_results(out / "results.json")["entries"]
    (after,) = compare(data, out, study=str(STORED / "study.toml"), seeds=2, resume=True, quiet=True)["entries"]
    assert after["runs"][0] == before["runs"][0] and len(after["runs"]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": "transl', "truncated"), ("[]", "not a translution comparison"), (None, "version 3")],
)
def test_foreign_results_are_left_alone(data, tmp_path, text, message):
    text = text or (STORED / "results.json").read_text().replace('"version": 1', '"version": 3')
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        compare(data, tmp_path, **SMALL, resume=True)
    assert (tmp_path / "results.json").read_text() == text


def test_the_cost_of_a_step_is_measured(data, tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(matching, "TIMING_SECONDS", 0)
    first, second = compare(data, tmp_path / "out", **SMALL | {"seeds": 1, "steps": 1}, match="time")["entries"]
    assert first["step_seconds"] > 0 and first["pace"] is None and second["steps"] == max(1, round(1 / second["pace"]))
