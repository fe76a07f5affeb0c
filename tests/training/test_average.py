"""--average."""

import pytest
import torch

from training import tiny
from translution import evaluate, load, train
from translution.training import loop

PYRAMID = {"dim": 16, "heads": 2, "batch_size": 6, "steps": 14, "eval_every": 0, "quiet": True}


def test_a_run_answers_with_the_average_and_trains_as_without_it(arrays, tmp_path, monkeypatch):
    update, states = loop.update, []

    def recorded(model, *args, **keywords):
        update(model, *args, **keywords)
        states.append({name: value.clone() for name, value in model.state_dict().items()})

    with monkeypatch.context() as patch:
        patch.setattr(loop, "update", recorded)
        train(arrays, tmp_path / "plain", **PYRAMID, smoothing=0)
    result = train(arrays, tmp_path / "run", **PYRAMID, smoothing=0, average=2)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "plain")
    assert result["loss"] == pytest.approx(evaluate(tmp_path / "run", arrays)["loss"])
    for name, found in load(tmp_path / "run").state_dict().items():
        mean = states[4][name]
        for state, span in zip(states[5:], [1.2, 1.4, 1.6, 1.8, *[2] * 5], strict=True):
            mean = mean + (state[name] - mean) / span if mean.is_floating_point() else state[name]
        torch.testing.assert_close(found, mean, msg=name)


@pytest.mark.parametrize("stop", [8, 9])
def test_the_average_survives_a_resume(stop, arrays, tmp_path):
    options = PYRAMID | {"average": 50, "eval_every": 4}
    train(arrays, tmp_path / "whole", **options)
    tiny.interrupt(arrays, tmp_path / "run", stop, **options)
    train(arrays, tmp_path / "run", resume=True)
    assert tiny.history(tmp_path / "run") == tiny.history(tmp_path / "whole")
    torch.testing.assert_close(*(load(tmp_path / run).state_dict() for run in ("run", "whole")), rtol=0, atol=0)
