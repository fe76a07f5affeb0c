"""--time, the defaults and training on. A clock that only work moves stands in for the machine."""

import math
import shlex
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from training import tiny
from translution import evaluate, load, predict, train
from translution.data.options import DataOptions
from translution.data.pipeline import open_data
from translution.runs.data import load_kind
from translution.runs.folder import read_log, read_run
from translution.tasks.classification import Classification
from translution.tasks.metrics import calibration_error
from translution.training import loop, scoring, step
from translution.training.options import Recipe, seconds_in
from translution.training.planning import budget, forecast, pace, rules, stopwatch
from translution.training.planning.rule import Size
from translution.training.planning.schedule import forgets

SMALL = {"dim": 8, "depth": 1, "batch_size": 4, "quiet": True}
READING = 5


@pytest.fixture
def clock(monkeypatch):
    """Reading takes 5 s, a step 1/16 s for each channel, and scoring 0.02 s an example."""
    clock = SimpleNamespace(now=1.0, slowing=1, after=0)
    clock.monotonic = clock.perf_counter = clock.process_time = lambda: clock.now

    def costing(work, seconds):
        def timed(*args, **keywords):
            clock.now += seconds(*args)
            return work(*args, **keywords)

        return timed

    def in_the_run(model, _):
        return model.config.dim / 16 * (clock.slowing if clock.now > clock.after else 1)

    for module in (loop, forecast, pace, stopwatch):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(pace, "update", costing(step.update, lambda model, _: model.config.dim / 16))
    monkeypatch.setattr(loop, "update", costing(step.update, in_the_run))
    monkeypatch.setattr(scoring, "count_targets", costing(step.count_targets, lambda targets: 0.02 * len(targets)))
    monkeypatch.setattr(budget, "open_for", costing(budget.open_for, lambda *_: READING))
    return clock


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    text = " ".join(np.random.default_rng(0).choice(["one", "two", "три", "四", "five.\n"], 9000))
    return tiny.write_text(tmp_path_factory.mktemp("words") / "words.txt", text)


@pytest.mark.parametrize(
    ("given", "seconds"), [(90, 90), (0.5, 0.5), ("90", 90), ("10m", 600), ("2H", 7200), ("1h 30min", 5400)]
)
def test_durations_are_read(given, seconds):
    assert seconds_in(given) == seconds_in(Recipe(time=given).time) == seconds


@pytest.mark.parametrize("given", ["soon", "", "0", "10x", "1:30", "nan", "inf", "1e99", "5ms", "999d"])
def test_a_time_that_cannot_be_read_gets_one_line_with_an_example(given, cli, text, tmp_path):
    (line,) = cli("train", text, "--out", tmp_path / "run", "--time", given, status=2).err.splitlines()
    assert "such as 90s, 10m or 2h" in line and not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{"eval_every": 3, "context": 8}, {"context": 2}])
def test_the_time_covers_reading_timing_and_validation(clock, words, tmp_path, options):
    train(words, tmp_path, time=40, **SMALL | options)
    assert clock.now - 1 == pytest.approx(40, rel=0.05)


def test_a_time_that_reading_uses_up_still_gives_a_run(clock, words, tmp_path, capsys):
    train(words, tmp_path, time=READING / 2, **SMALL | {"quiet": False})
    assert read_run(tmp_path)["steps"] == 1 and "so few steps are left" in capsys.readouterr().err


@pytest.mark.parametrize(("slowing", "after"), [(0.7, 0), (1.5, 0), (0.7, 17), (1.5, 17)])
def test_a_run_keeps_its_time_and_stays_exact_when_the_pace_changes(clock, words, tmp_path, cli, slowing, after):
    clock.slowing, clock.after, options = slowing, after, {"time": 30, "context": 8, **SMALL}
    train(words, tmp_path / "timed", **options | {"quiet": False})
    assert clock.now - 1 == pytest.approx(30, rel=0.05)
    flags = cli("--version").err.rpartition("the pace has changed, so to repeat this run: ")[2].partition("\n")[0]
    assert ("--planned-steps" in flags) == bool(after)
    cli("train", words, "--out", tmp_path / "again", *shlex.split(flags))
    clock.now = 1.0
    tiny.interrupt(words, tmp_path / "stopped", read_run(tmp_path / "timed")["steps"] - 2, **options)
    train(words, tmp_path / "stopped", resume=True, **options)
    for other in ("again", "stopped"):
        tiny.assert_same_weights(tmp_path / "timed", tmp_path / other)
        assert tiny.history(tmp_path / "timed") == tiny.history(tmp_path / other)


@pytest.mark.parametrize("kind", ["text", "images", "labelled"])
def test_the_printed_flags_repeat_a_timed_run(clock, words, tmp_path, cli, kind):
    data = {
        "text": lambda: words,
        "images": lambda: tiny.write_arrays(tmp_path / "a.npz", size=(19, 23)),
        "labelled": lambda: tiny.write_reviews(tmp_path / "a.csv"),
    }[kind]()
    train(data, tmp_path / "timed", time="12s", **SMALL | {"quiet": False})
    flags = shlex.split(cli("--version").err.partition("to repeat this run: ")[2].partition("\n")[0])
    cli("train", data, "--out", tmp_path / "again", *flags)
    assert "--steps" in flags and "--time" not in flags
    tiny.assert_same_weights(tmp_path / "timed", tmp_path / "again")
    assert tiny.history(tmp_path / "timed") == tiny.history(tmp_path / "again")


def test_a_timed_run_resumes_exactly_with_its_flags_or_with_none(clock, words, tmp_path, cli):
    train(words, tmp_path / "whole", time=20, seed=3, **SMALL)
    tiny.interrupt(words, tmp_path / "run", 4, time=20, seed=3, **SMALL)
    clock.monotonic = clock.perf_counter = lambda: 0.0  # nothing is timed again
    with pytest.raises(ValueError, match=r"--time was 20s, now 1m.*once it has finished"):
        train(words, tmp_path / "run", time=60, resume=True)
    tiny.interrupt(words, tmp_path / "run", 9, time="20s", seed=3, resume=True, **SMALL)
    cli("train", words, "--out", tmp_path / "run", "--resume")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")
    assert tiny.history(tmp_path / "run") == tiny.history(tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "dim"),
    [({"time": 15}, 8), ({"time": 40}, 16), ({"time": 90}, 16), ({"time": 90, "dim": 12}, 12), ({"steps": 2}, 16)],
)
def test_the_size_follows_the_time_and_the_data(clock, arrays, tmp_path, monkeypatch, options, dim):
    ladder = [(8, 0, 0), (16, 20, 10), (24, 20, 1000)]
    sizes = tuple(
        Size({"dim": dim, "depth": 1, "heads": 1, "batch_size": 2, "lr": 0.01}, *least) for dim, *least in ladder
    )
    monkeypatch.setitem(rules.BEST, "pyramid", rules.Rule({"mixer": "attention"}, sizes, usual=2))
    train(arrays, tmp_path, quiet=True, **options)
    assert load(tmp_path).config.dim == dim


def test_with_no_length_a_run_says_how_long_and_stops_sooner_on_small_data(clock, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(rules.BEST, "encoder", replace(rules.ENCODER, fewest_steps=10))
    train(tiny.write_reviews(tmp_path / "a.csv"), tmp_path / "run", dim=8, depth=1, batch_size=2)
    assert capsys.readouterr().err.startswith("Training for less than the usual five minutes") and clock.now < 50
    assert read_run(tmp_path / "run")["steps"] == 3 * 34 // 2


def test_the_defaults_are_the_best_and_a_papers_model_keeps_its_own(words, arrays, tmp_path):
    def chosen(data, **options):
        train(data, tmp_path, steps=1, batch_size=2, eval_examples=2, quiet=True, overwrite=True, **options)
        own, config = read_run(tmp_path)["options"], load(tmp_path).config
        mixers = {mixer.name for mixer in config.mixers}
        return own["model"], mixers, own["optimizer"], own["schedule"], (own["tokenizer"] or "")[:3]

    assert chosen(words) == ("lm-a", {"near", "depthwise"}, "muon", "linear", "bpe")
    assert chosen(arrays) == ("pyramid-a", {"conv"}, "muon", "linear", "")
    assert chosen(arrays, patch_size=4) == ("vit-a", {"depthwise"}, "muon", "linear", "")
    assert chosen(words, model="gpt-a", dim=12, depth=1) == ("gpt-a", {"alpha"}, "adamw", "cosine", "")


@pytest.mark.parametrize(
    ("structures", "epochs", "lr", "average"), [(200, 120, 0.005, 300), (200, 25, 0.01, None), (1000, 120, 0.01, None)]
)
def test_only_a_long_run_on_few_structures_slows_down_and_averages(structures, epochs, lr, average):
    rule = rules.BEST["potential"]
    values = rule.values(rule.sizes[0], {"batch_size": 2}, structures * epochs // 2, epochs)
    assert (values["lr"], values.get("average")) == (lr, average)


def test_a_very_short_text_gets_a_smaller_model(tmp_path):
    train(tiny.write_text(tmp_path / "a.txt", "to be or not to be, that is it"), tmp_path / "run", steps=2, quiet=True)
    config = load(tmp_path / "run").config
    assert config.context < 10 and config.vocab == 257 and config.dim < 128


@pytest.mark.parametrize(
    ("steps", "epochs", "lr"), [(900, 4, 0.01), (900, 8, 0.005), (100, 40, 0.01), (400, 80, 0.0025)]
)
def test_repeating_a_text_lowers_the_rate_but_leaves_enough_to_learn_it(steps, epochs, lr):
    assert rules.LM.values(rules.LM.sizes[0], {}, steps, epochs)["lr"] == lr


@pytest.mark.parametrize(
    ("steps", "begun_at", "emptied"), [(14, 0, []), (15, 0, [10]), (34, 0, [10, 20]), (30, 13, [14, 20]), (19, 8, [10])]
)
def test_ngrams_start_each_epoch_afresh_if_they_can_fill_up_again(steps, begun_at, emptied):
    assert [at for at in range(begun_at + 1, steps + 1) if forgets(at, steps, 10, begun_at)] == emptied


def test_a_run_that_empties_its_ngrams_resumes_exactly(text, tmp_path):
    options = SMALL | {"steps": 40, "context": 8, "eval_every": 1}
    train(text, tmp_path / "whole", **options)
    epoch = open_data(text, DataOptions(tokenizer="bpe:257", context=8)).split("train").epoch
    tiny.interrupt(text, tmp_path / "run", math.ceil(epoch / 4), **options)
    assert not tiny.weights(tmp_path / "run")["ngrams.weight"].any()
    train(text, tmp_path / "run", resume=True, quiet=True)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")
    assert tiny.weights(tmp_path / "run")["ngrams.weight"].any()


@pytest.fixture
def finished(words, tmp_path):
    train(words, tmp_path / "run", steps=10, context=8, eval_examples=30, **SMALL)
    return tmp_path / "run"


def test_more_steps_train_a_finished_run_on(words, finished, cli):
    before, log = read_run(finished), read_log(finished)
    cli("train", words, "--out", finished, "--resume", "--steps", 30)
    after = read_run(finished)
    assert after["result"]["loss"] < before["result"]["loss"] and after["seconds"] > before["seconds"]
    assert (after["steps"], after["extended"]) == (30, [10]) and read_log(finished)[:10] == log[:10]
    assert [row["step"] for row in read_log(finished) if row["split"] == "train"] == [*range(1, 31)]
    with pytest.raises(ValueError, match="--steps was 30, now 20"):
        train(words, finished, resume=True, steps=20)


def test_more_time_is_a_new_total(clock, words, tmp_path):
    train(words, tmp_path, time=20, **SMALL)
    with pytest.raises(ValueError, match="has had 20s"):
        train(words, tmp_path, time=15, resume=True)
    clock.now = 1
    result = train(words, tmp_path, time="1m", resume=True)
    assert clock.now - 1 == pytest.approx(40, rel=0.05)
    assert train(words, tmp_path, time=60, resume=True) == result and len(read_run(tmp_path)["extended"]) == 1


@pytest.mark.parametrize("stop", [10, 14, "unsaved"])
def test_training_on_loses_nothing_if_it_is_stopped(words, finished, tmp_path, monkeypatch, stop):
    options = {"steps": 20, "resume": True, "quiet": True, "eval_every": 3}
    before, whole = evaluate(finished, words, examples=30), shutil.copytree(finished, tmp_path / "whole")
    train(words, whole, **options)
    if stop == "unsaved":
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(loop, "seed_dropout", lambda seed, at, rank: (1 / (at - 17), step.seed_dropout(seed, at, 0)))
            train(words, finished, **options)
    else:
        tiny.interrupt(words, finished, stop, signal.SIGINT, **options)
    assert evaluate(finished, words, examples=30)["loss"] <= before["loss"]
    train(words, finished, resume=True, quiet=True)
    tiny.assert_same_weights(finished, whole)
    assert tiny.history(finished) == tiny.history(whole)


def test_a_released_run_trains_on_with_no_other_flag(tmp_path):
    stored = Path(__file__).parent / "stored_v1"
    run, data = shutil.copytree(stored / "run", tmp_path / "run"), stored / "stripes.npz"
    first = train(data, run, resume=True, quiet=True)
    for own in ("best", "last"):  # which that release did not write
        shutil.rmtree(run / own)
    assert train(data, run, resume=True, steps=40, quiet=True)["loss"] < first["loss"]


def test_the_temperature_undoes_too_much_or_too_little_confidence():
    task, logits = Classification(("a", "b", "c")), torch.randn(20_000, 3) * 2
    targets = logits.softmax(1).multinomial(1)[:, 0]
    assert [task.temperature(logits * by, targets) for by in (0.5, 3)] == pytest.approx([0.5, 3], rel=0.03)
    right, labels = torch.eye(3).repeat(6, 1), torch.arange(18) % 3
    assert task.temperature(right[:3], labels[:3]) == 1
    assert (right / task.temperature(right, labels)).softmax(1).max() == pytest.approx((18 + 2 / 3) / 20, abs=0.001)
    found = calibration_error(torch.tensor([0.9, 0.9, 0.55, 0.55]), torch.tensor([True, False, True, False]))
    assert found == pytest.approx((0.8 + 0.1) / 4)


def test_a_classifier_of_texts_answers_with_calibrated_probabilities(tmp_path):
    random = np.random.default_rng(0)
    rows = [f"{''.join(random.choice([*'abcdefgh'], 6))},{random.choice(['x', 'y'])}\n" for _ in range(300)]
    (data := tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
    run = tmp_path / "run"
    result = train(data, run, steps=150, dim=32, lr=0.02, dropout=0, val_fraction=0.5, eval_every=0, quiet=True)
    assert evaluate(run, data) == tiny.close_to(result, 1e-4)
    assert result["loss"] < 0.7 and evaluate(run / "last", data)["loss"] > 0.9  # the labels are random
    assert max(answer["probability"] for answer in predict(run, data)) < 0.8
    best, last = (load_file(own / "model.safetensors") for own in (run, run / "last"))
    assert [name for name in best if not best[name].equal(last[name])] == ["head.bias", "head.weight"]
    assert load_kind(run).calibrated
