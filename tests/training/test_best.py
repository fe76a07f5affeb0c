"""RUN/best, and --patience."""

import json
import shutil

import pytest

from training import tiny
from translution import evaluate, train
from translution.training import loop
from translution.training.folder import read_log, read_run

OPTIONS = tiny.NOISY | {"steps": 12, "eval_every": 1}
ACCURACY = [0.3, 0.5, 0.4, 0.7, 0.7, 0.6, 0.5, 0.9, 0.1, 0.1, 0.1, 0.1]


@pytest.fixture
def scripted(monkeypatch):
    """Validation gives the accuracies above, by step, beside the true loss."""
    validate, score = loop._Training._validate, loop._score

    def at_step(self):
        monkeypatch.setattr(loop, "_score", lambda *args: score(*args) | {"accuracy": ACCURACY[self.at.step - 1]})
        return validate(self)

    monkeypatch.setattr(loop._Training, "_validate", at_step)


def best(run):
    return json.loads((run / "best/best.json").read_bytes())


@pytest.mark.parametrize(("metric", "pick"), [("loss", min), ("balanced_accuracy", max)])
def test_best_is_a_standalone_copy_at_the_best_validation(metric, pick, arrays, tmp_path):
    last = train(arrays, tmp_path / "run", **OPTIONS, lr=0.3, metric=metric)
    wanted = pick((row for row in read_log(tmp_path / "run") if row["split"] == "val"), key=lambda row: row[metric])
    assert best(tmp_path / "run")["step"] == wanted["step"] < 12
    assert evaluate(tmp_path / "run", arrays)["loss"] == pytest.approx(last["loss"])
    shutil.move(tmp_path / "run/best", tmp_path / "alone")
    shutil.rmtree(tmp_path / "run")
    assert evaluate(tmp_path / "alone", arrays)["loss"] == pytest.approx(wanted["loss"])


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize("stop", [4, 5, 6])
def test_patience_and_the_best_weights_survive_a_resume(stop, arrays, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    result = train(arrays, whole, **OPTIONS, patience=3)
    assert (read_run(whole)["stopped_at"], best(whole)["step"]) == (7, 4)
    tiny.interrupt(arrays, run, stop, **OPTIONS, patience=3)
    for _ in range(2):
        assert train(arrays, run, **OPTIONS, patience=3, resume=True) == result
    assert best(run) == best(whole)
    assert tiny.history(run) == tiny.history(whole)
    tiny.assert_same_weights(run, whole)
    tiny.assert_same_weights(run / "best", whole / "best")


def test_a_metric_of_another_task_is_refused(arrays, tmp_path):
    with pytest.raises(ValueError, match=r"metric.*accuracy.*rmse|rmse.*accuracy"):
        train(arrays, tmp_path / "run", **OPTIONS, metric="rmse")
    assert not (tmp_path / "run").exists()
