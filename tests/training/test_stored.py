"""A run of format version 1, stopped after 3 of its 6 steps. Every later release must open and finish it."""

import json
import shutil
from pathlib import Path

import pytest

from translution.training.evaluation import evaluate
from translution.training.folder import read_log, read_run
from translution.training.loop import train

STORED = Path(__file__).parent / "stored_v1"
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
