import copy
import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from training import tiny
from translution import create_model, load
from translution.data.batches import TrainBatches
from translution.data.pipeline import open_data
from translution.runs.folder import read_log, read_run
from translution.training import loop
from translution.training.loop import train
from translution.training.options import Recipe
from translution.training.planning.schedule import rate
from translution.training.step import compute_gradient
from translution.training.world import World

CPU = World(torch.device("cpu"))


@pytest.mark.parametrize("mixer", ["attention", "alpha:rank=2", "translution", "translution+attention:position=rope"])
def test_every_mixer_learns_images_and_text(mixer, arrays, text, tmp_path):
    options = {"mixer": mixer, "steps": 40, "lr": 2e-2, "dim": 16}
    assert train(arrays, tmp_path / "images", **tiny.IMAGES | options)["accuracy"] == 1
    assert train(text, tmp_path / "text", **tiny.TEXT | options)["perplexity"] < 1.5


def test_the_loop_equals_a_plain_pytorch_one(arrays, tmp_path):
    train(arrays, tmp_path, **tiny.IMAGES, seed=3, lr=1e-2, warmup=0, clip=0.5, weight_decay=0.3)

    torch.manual_seed(3)
    model = create_model("vit-a", **tiny.MODEL, image_size=8, patch_size=4, channels=1, classes=3, stem="linear")
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.3},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    norms = []
    for inputs, targets in TrainBatches(open_data(arrays).splits["train"], batch_size=6, seed=3).stream(0, 6):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        schedule.step()
    assert max(norms) > 0.5
    assert [r["grad_norm"] for r in read_log(tmp_path) if r["split"] == "train"] == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(tiny.weights(tmp_path), model.state_dict(), rtol=0, atol=2e-4)


def test_the_rate_rises_in_a_line_and_falls_as_a_cosine():
    rates = [rate(step, 100, Recipe(lr=2.0, warmup=0.1, schedule="cosine", decay=1)) for step in range(100)]
    assert rates[:10] == pytest.approx([0.2 * (step + 1) for step in range(10)])
    assert (rates[10], rates[55]) == pytest.approx((2.0, 1.0))
    assert 0 < rates[-1] < 1e-3
    assert [rate(0, 1, Recipe(lr=2.0, warmup=warmup, decay=1)) for warmup in (0, 1)] == [2.0, 2.0]


def test_the_rate_may_stay_flat_and_then_fall_in_a_line():
    recipe = Recipe(lr=2.0, warmup=0.2, schedule="linear", decay=0.4)
    assert [rate(step, 10, recipe) for step in range(10)] == [1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5]


@pytest.mark.parametrize(("steps", "rest"), [(7, []), (9, [1.5, 1]), (12, [1.5, 1, 0.75, 0.5, 0.25])])
def test_the_rate_follows_the_planned_steps_until_their_decay_is_half_over(steps, rest):
    recipe = Recipe(lr=2.0, warmup=0.2, schedule="linear", decay=0.4, planned_steps=10)
    assert [rate(step, steps, recipe) for step in range(steps)] == [1, 2, 2, 2, 2, 2, 2, *rest]


@pytest.mark.parametrize("pieces", [2, 3, 4])
def test_accumulation_gives_the_whole_batchs_gradient_with_unequal_token_counts(pieces):
    model = create_model("gpt-a", **tiny.MODEL, context=8, vocab=11, dtype=torch.float64)
    inputs, targets = torch.randint(11, (2, 4, 8))
    targets[0, 1:] = targets[1] = targets[3, 6:] = -100
    loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    expected = torch.autograd.grad(loss, list(model.parameters()))
    assert compute_gradient(model, inputs, targets, CPU, pieces=pieces).loss == pytest.approx(loss.item())
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), rtol=1e-5, atol=1e-7)


def test_activation_checkpointing_recomputes_blocks_and_changes_no_bit(arrays, tmp_path):
    calls = []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(type(m).__name__))
    try:
        train(arrays, tmp_path / "kept", **tiny.NOISY)
        plain = calls.count("AlphaTranslution")
        train(arrays, tmp_path / "recomputed", **tiny.NOISY, activation_checkpointing=True)
    finally:
        hook.remove()
    assert calls.count("AlphaTranslution") == 2 * plain + 6 * 2
    tiny.assert_same_weights(tmp_path / "kept", tmp_path / "recomputed")


@pytest.mark.parametrize("mixer", ["alpha:rank=2", "translution"])
def test_bfloat16_follows_float32_and_keeps_float32_weights(mixer, text, tmp_path):
    exact = train(text, tmp_path / "exact", **tiny.TEXT | {"mixer": mixer})
    rough = train(text, tmp_path / "rough", **tiny.TEXT | {"mixer": mixer}, precision="bfloat16")
    assert 0 < abs(rough["loss"] - exact["loss"]) < 0.02
    assert {value.dtype for value in tiny.weights(tmp_path / "rough").values()} == {torch.float32}


def test_a_run_on_the_fast_path_follows_one_on_the_reference(text, tmp_path):
    losses = []
    for backend in ("auto", "reference"):
        train(text, tmp_path / backend, **tiny.TEXT | {"mixer": "translution+alpha"}, backend=backend, lr=1e-2)
        losses.append([record["loss"] for record in read_log(tmp_path / backend)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.slow
def test_a_compiled_run_follows_an_eager_one_and_loads_plain(arrays, tmp_path):
    from torch._dynamo.utils import counters

    options = tiny.IMAGES | {"depth": 1, "eval_examples": 6}
    eager = train(arrays, tmp_path / "eager", **options)
    graphs = counters["stats"]["unique_graphs"]
    compiled = train(arrays, tmp_path / "compiled", **options, compile=True, activation_checkpointing=True)
    assert counters["stats"]["unique_graphs"] > graphs
    assert compiled["loss"] == pytest.approx(eager["loss"], rel=1e-4)
    x = torch.randn(2, 1, 8, 8)
    torch.testing.assert_close(load(tmp_path / "compiled")(x), load(tmp_path / "eager")(x), rtol=0, atol=1e-3)


def test_the_log_has_a_record_a_line_and_tensorboard_agrees(arrays, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train(arrays, tmp_path, **tiny.IMAGES | {"steps": 7}, log_every=3, eval_every=4, tensorboard=True)
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    expected = [(1, "train"), (3, "train"), (4, "val"), (6, "train"), (7, "train"), (7, "val")]
    assert [(record["step"], record["split"]) for record in records] == expected
    assert records[0].keys() == {"step", "split", "loss", "lr", "grad_norm", "seconds"}
    assert records[-1].items() > result.items()
    assert read_run(tmp_path)["result"] == result
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 3, 6, 7]
    assert events.Scalars("val/loss")[-1].value == pytest.approx(result["loss"])


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_loss_rate_and_time_left(terminal, arrays, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    train(arrays, tmp_path, **tiny.IMAGES | {"quiet": False})
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("parameters", "loss ", "lr ", "<00:00" if terminal else " left"))
    assert ("\r" in shown) == terminal


def test_validating_more_often_changes_no_weight(arrays, tmp_path):
    train(arrays, tmp_path / "rarely", **tiny.NOISY)
    train(arrays, tmp_path / "often", **tiny.NOISY, eval_every=1)
    tiny.assert_same_weights(tmp_path / "rarely", tmp_path / "often")


def test_the_seed_decides_the_run(arrays, tmp_path):
    losses = [train(arrays, tmp_path / str(i), **tiny.NOISY, seed=seed)["loss"] for i, seed in enumerate((1, 1, 2))]
    assert losses[0] == losses[1] != losses[2]


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(arrays, tmp_path, monkeypatch):
    # The fourth update leaves weights that are finite, yet overflow in the next pass. They must not be saved.
    monkeypatch.setattr(loop, "rate", lambda step, *_: 1e30 if step == 3 else 1e-3)
    with pytest.raises(FloatingPointError, match=r"loss became nan after step 4; .* checkpoint of step 3"):
        train(arrays, tmp_path, **tiny.IMAGES, checkpoint_every=1)
    assert load(tmp_path)(torch.randn(2, 1, 8, 8)).isfinite().all()
    assert all(math.isfinite(record["loss"]) for record in read_log(tmp_path))
    assert read_run(tmp_path)["result"] is None


def test_a_last_step_that_ruins_the_weights_is_not_saved(arrays, tmp_path):
    with pytest.raises(FloatingPointError, match=r"validation loss became nan .* no checkpoint yet"):
        train(arrays, tmp_path, **tiny.IMAGES | {"steps": 1}, lr=1e30)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_file_that_turns_out_bad_is_named_and_costs_no_step(tmp_path):
    data = open_data(tiny.write_folders(tmp_path / "photos"))
    val = data.splits["val"]
    train(data, tmp_path / "whole", **tiny.IMAGES)
    broken = replace(data, splits={**data.splits, "val": copy.copy(val)})

    def fail(indices):
        raise ValueError("cannot read 7.png")

    broken.splits["val"].examples = fail
    with pytest.raises(ValueError, match=r"7\.png"):
        train(broken, tmp_path / "run", **tiny.IMAGES)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")
    assert train(data, tmp_path / "run", **tiny.IMAGES, resume=True) == read_run(tmp_path / "whole")["result"]
