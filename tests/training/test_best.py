"""The best weights, and --patience."""

import json
import shutil

import numpy as np
import pytest
import torch

from training import tiny
from translution import evaluate, load, predict, train
from translution.runs.folder import read_log, read_run
from translution.training import loop

OPTIONS = tiny.NOISY | {"steps": 12, "eval_every": 1}
ACCURACY = [0.3, 0.5, 0.4, 0.7, 0.7, 0.6, 0.5, 0.9, 0.1, 0.1, 0.1, 0.1]


@pytest.fixture
def scripted(monkeypatch):
    """Validation gives the accuracies above, by step, beside the true loss."""
    validate, score = loop._Training._validate, loop.validate

    def at_step(self):
        monkeypatch.setattr(loop, "validate", lambda *args: score(*args) | {"accuracy": ACCURACY[self.at.step - 1]})
        return validate(self)

    monkeypatch.setattr(loop._Training, "_validate", at_step)


def best(run):
    return json.loads((run / "best/best.json").read_bytes())


@pytest.mark.parametrize(("metric", "sign"), [("loss", 1), ("balanced_accuracy", -1)])
def test_a_run_answers_with_its_best_weights_and_keeps_the_last(metric, sign, arrays, tmp_path, monkeypatch):
    # The last step wrecks the model. Its accuracy on so few examples would be luck, so that is set.
    monkeypatch.setattr(loop, "rate", lambda step, *_: 0.03 if step < 11 else 10.0)
    score, spoilt = loop.validate, iter([{}] * 11 + [{"balanced_accuracy": 0.0}])
    monkeypatch.setattr(loop, "validate", lambda *args: score(*args) | next(spoilt))
    result = train(arrays, run := tmp_path / "run", **OPTIONS, metric=metric)
    rows = [row for row in read_log(run) if row["split"] == "val"]
    wanted = min(rows, key=lambda row: (sign * row[metric], row["loss"]))
    assert best(run)["step"] == wanted["step"] < 12
    assert result["loss"] == wanted["loss"] == pytest.approx(evaluate(run, arrays)["loss"])
    torch.testing.assert_close(load(run).state_dict(), load(run / "best").state_dict(), rtol=0, atol=0)
    assert (
        predict(run, np.eye(8) * 255)
        == predict(run / "best", np.eye(8) * 255)
        != predict(run / "last", np.eye(8) * 255)
    )
    for name, row in (("best", wanted), ("last", rows[-1])):
        assert evaluate(shutil.move(run / name, tmp_path / name), arrays)["loss"] == pytest.approx(row["loss"])


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize("stop", [4, 5, 6])
def test_patience_and_the_best_weights_survive_a_resume(stop, arrays, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    result = train(arrays, whole, **OPTIONS, patience=3)
    assert (read_run(whole)["stopped_at"], best(whole)["step"]) == (7, 5)  # which ties step 4, at a lower loss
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
