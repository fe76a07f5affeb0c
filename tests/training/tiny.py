"""Small data, small runs, and child processes that start quickly, for the tests of training and the command line."""

import faulthandler
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from translution.runs.folder import read_log
from translution.training import loop

MODEL = {"dim": 8, "depth": 2, "heads": 2, "mixer": "alpha:rank=2"}
IMAGES = {**MODEL, "model": "vit-a", "patch_size": 4, "batch_size": 6, "steps": 6, "quiet": True, "device": "cpu"}
TEXT = {**MODEL, "model": "gpt-a", "context": 8, "batch_size": 4, "steps": 6, "quiet": True, "device": "cpu"}
WORDS = "ugh", "wow"
# Everything that draws random numbers.
NOISY = {**IMAGES, "dropout": 0.2, "crop": True, "flip": True, "mixup": 0.8, "cutmix": 1.0, "checkpoint_every": 2}


def stripes(count, classes, seed=0, size=(8, 8)):
    """Noisy images whose class is the row, within each patch of four, that is bright."""
    labels = np.arange(count) % classes
    images = np.random.default_rng(seed).integers(0, 60, (count, *size), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[label % 4 :: 4, :: 1 + label // 4] += 180
    return images, labels


def write_arrays(path, *, classes=3, train=20, val=9, seed=0, size=(8, 8)):
    arrays = {}
    for offset, (name, count) in enumerate({"train": train, "val": val, "test": 7}.items()):
        arrays[f"{name}_images"], arrays[f"{name}_labels"] = stripes(count, classes, 3 * seed + offset, size)
    np.savez(path, **arrays)
    return path


def write_folders(root, names=("ant", "bee", "猫 cat"), each=6):
    for index, (image, label) in enumerate(zip(*stripes(each * len(names), len(names)), strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index}.png")
    return root


def write_text(path, text="abcdé " * 100):
    path.write_text(text, encoding="utf-8")
    return path


def write_reviews(path, labels=("bad", "good")):
    rows = [
        f"{word} {n}{f' {word}' * (n % 3)},{label}"
        for n in range(20)
        for word, label in zip(WORDS, labels, strict=True)
    ]
    path.write_text("\n".join(["text,label", *rows]), encoding="utf-8")
    return path


def weights(run):
    """The last ones."""
    folder = Path(run, "last") if Path(run, "last").is_dir() else run
    return {key: value.clone() for key, value in load_file(Path(folder, "model.safetensors")).items()}


def assert_same_weights(run, other, tolerance=0.0):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=tolerance)


def close_to(metrics, rel):
    return {key: pytest.approx(value, rel=rel) if isinstance(value, float) else value for key, value in metrics.items()}


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("[!.]*") if path.is_file()}


def flags(options):
    words = []
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}"] + ([] if value is True else [str(value)])
    return words


def history(run):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in read_log(run)]


def interrupt(data, out, step, number=signal.SIGTERM, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"after step {step} ") as stop:
        patch.setattr(loop, "seed_dropout", signal_at(step, number))
        loop.train(data, out, **options)
    assert stop.value.number == number


def signal_at(step, number=signal.SIGTERM, *, group=False):
    """A stand-in for `loop.seed_dropout` that sends a signal once `step` steps are done."""
    original = loop.seed_dropout

    def seed_dropout(seed, current, rank):
        if current == step:
            os.killpg(0, number) if group else os.kill(os.getpid(), number)
        original(seed, current, rank)

    return seed_dropout


def start(function, *args, **keywords):
    """Runs a function of this package in a child with one thread, forked from a server that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["translution.training.loop", "torch._dynamo"])
    child = context.Process(target=_child, args=(function, args, keywords, dict(os.environ)))
    child.start()
    return child


def finish(child, seconds=900):
    child.join(seconds)
    child.kill()
    return child.exitcode


def _child(function, args, keywords, environment):
    os.setsid()
    faulthandler.enable()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    try:
        function(*args, **keywords)
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + interrupt.number)


def train_until_signal(data, out, step, number, **options):
    loop.seed_dropout = signal_at(step, number, group=True)
    loop.train(data, out, **options)


def train_until_operation(data, out, count, **options):
    """Trains, and is killed just before its `count`-th operation that may change the run's folder."""

    def watch(event, args):
        nonlocal count
        if event == "open":
            changes = args[2] & (os.O_WRONLY | os.O_RDWR) and str(args[0]).startswith(str(out))
        else:
            changes = event in ("os.rename", "os.remove", "os.truncate") and str(args[0]).startswith(str(out))
        count -= bool(changes)
        if changes and count == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    loop.train(data, out, **options)
