"""Two gloo processes on the loopback interface against one process."""

import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from images.test_segmentation import write as write_scenes
from training import ranks, tiny
from translution import load
from translution.inference.evaluation import evaluate
from translution.runs import folder
from translution.training.loop import train
from translution.training.options import Execution
from translution.training.world import World

pytestmark = pytest.mark.slow

# Sums are taken in another order, and AdamW turns a tiny gradient's rounding into a share of a step of 1e-3.
CLOSE = 5e-5


@pytest.fixture(scope="module", params=["ddp", "fsdp"])
def pair(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    five = tiny.write_arrays(root / "five.npz", classes=2, val=5)
    tiny.write_arrays(root / "one.npz", classes=2, val=1)
    tiny.write_text(root / "corpus.txt")
    (root / "pairs.tsv").write_text("en\tfr\n" + "".join(f"{n} {'cat ' * (n % 4)}\tchat {n}\n" for n in range(40)))
    write_scenes(root / "scenes")
    begun = tiny.start(tiny.train_until_signal, five, root / "begun alone", 3, signal.SIGTERM, **ranks.IMAGES)
    assert tiny.finish(begun) == 128 + signal.SIGTERM
    with folder.locked(root / "locked"):
        children = [tiny.start(ranks.work, rank, request.param, root) for rank in range(2)]
        assert [tiny.finish(child) for child in children] == [0, 0]
    found = [json.loads((root / f"{rank}.json").read_text()) for rank in range(2)]
    return SimpleNamespace(root=root, parallel=request.param, found=found)


def test_gradients_equal_one_processs(pair):
    expected, gradient, _ = ranks.gradients(World(torch.device("cpu")), Execution())
    torch.testing.assert_close(load_file(pair.root / "gradients.safetensors"), expected, rtol=1e-4, atol=1e-7)
    assert pair.found[0]["gradient"] == pair.found[1]["gradient"] == pytest.approx(gradient, rel=1e-5)


def test_each_process_holds_half_of_the_tables_under_fsdp(pair):
    shares = [found["share"] for found in pair.found]
    assert shares == (pytest.approx([5 / 9, 4 / 9]) if pair.parallel == "fsdp" else [1, 1])


@pytest.mark.parametrize("name", ["five", "one", "text", "lm", "pairs", "muon", "tuned"])
def test_runs_equal_one_processs_and_load_plain(name, pair, tmp_path):
    data, options = {
        "five": ("five.npz", ranks.IMAGES),
        "one": ("one.npz", ranks.IMAGES),
        "text": ("corpus.txt", ranks.TEXT),
        "lm": ("corpus.txt", ranks.LM),
        "pairs": ("pairs.tsv", ranks.PAIRS),
        "muon": ("five.npz", ranks.MUON),
        "tuned": ("five.npz", ranks.IMAGES | {"init": pair.root / "five", "image_size": 12}),
    }[name]
    expected = train(pair.root / data, tmp_path, **options)
    assert pair.found[0][name] == pair.found[1][name] == tiny.close_to(expected, 1e-4)
    for own in ("", "last"):
        found, alone = (load(run / own).state_dict() for run in (pair.root / name, tmp_path))
        torch.testing.assert_close(found, alone, rtol=0, atol=CLOSE)
    losses = [[record["loss"] for record in folder.read_log(run)] for run in (pair.root / name, tmp_path)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize(("name", "data"), [("pyramid", "five.npz"), ("masks", "scenes")])
def test_a_pyramid_is_scored_with_the_statistics_that_are_saved(name, data, pair):
    """Each process normalises its own examples, so the run is not that of one process."""
    assert pair.found[0][name] == pair.found[1][name]
    scores = evaluate(pair.root / name, pair.root / data)
    assert pair.found[0][name]["loss"] == pytest.approx(scores["loss"], rel=1e-3)
    assert scores["loss"] < folder.read_log(pair.root / name)[0]["loss"]


def test_evaluation_counts_five_examples_and_one_once_each(pair):
    for index, (name, count) in enumerate([("five.npz", 5), ("one.npz", 1)]):
        expected = evaluate(pair.root / "five", pair.root / name)
        assert expected["examples"] == count
        assert pair.found[0]["evaluate"][index] == pair.found[1]["evaluate"][index] == tiny.close_to(expected, 1e-5)


def test_a_signal_to_one_process_saves_and_the_resumed_run_is_bit_equal(pair):
    assert all(found["resumed checkpoint"] for found in pair.found)
    tiny.assert_same_weights(pair.root / "resumed", pair.root / "whole")
    assert all(found["muon resumed checkpoint"] for found in pair.found)
    tiny.assert_same_weights(pair.root / "muon resumed", pair.root / "muon")
    assert tiny.history(pair.root / "muon resumed") == tiny.history(pair.root / "muon")  # which scores the average


def test_the_processes_agree_on_the_steps_that_fit_a_time(pair):
    run = folder.read_run(pair.root / "timed")
    assert pair.found[0]["longer"] == pair.found[1]["longer"] == run["result"]
    assert run["steps"] > run["extended"][0] and run["options"]["tokenizer"] == "bpe:257"


def test_a_run_resumes_on_another_number_of_processes(pair):
    assert pair.found[0]["left checkpoint"]
    train(pair.root / "five.npz", pair.root / "left", **ranks.IMAGES, resume=True)
    tiny.assert_same_weights(pair.root / "left", pair.root / "five", CLOSE)
    tiny.assert_same_weights(pair.root / "begun alone", pair.root / "five", CLOSE)


def test_a_failure_on_the_first_process_stops_the_other(pair):
    assert "another process is training" in pair.found[0]["locked"]
    assert "another one failed" in pair.found[1]["locked"]


def test_torchrun_starts_the_command_line(arrays, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["-m", "translution", "train", arrays, "--out", tmp_path / "two", "--parallel", "fsdp"]
    done = subprocess.run(
        [sys.executable, *launch, *command, *tiny.flags(tiny.IMAGES)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": ranks.LOOPBACK},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the run is in") == 1
    train(arrays, tmp_path / "one", **tiny.IMAGES)
    tiny.assert_same_weights(tmp_path / "two", tmp_path / "one", CLOSE)
