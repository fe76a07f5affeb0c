import multiprocessing
import os
import pickle
import signal
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from translution.data.batches import TrainBatches
from translution.data.images.augment import mixed, random_box
from translution.data.options import Augment, DataOptions
from translution.data.pipeline import open_data

PAPER = Augment(crop=True, flip=True, rand_augment=True, mixup=0.8, cutmix=1.0)


def arrays(folder, shape, **options):
    """Ten examples, each its own class."""
    pixels = np.random.default_rng(0).integers(0, 256, (10, *shape), np.uint8)
    np.savez(folder / "data.npz", x_train=pixels, y_train=np.arange(10), x_val=pixels, y_val=np.arange(10))
    return open_data(folder / "data.npz", DataOptions(**options)).split("train")


@pytest.fixture(params=["photos", "canvas", "volumes", "text"])
def batches(request, tmp_path):
    if request.param == "text":
        (tmp_path / "a.txt").write_text(" ".join(map(str, range(200))))
        split, augment = open_data(tmp_path / "a.txt", DataOptions(context=8)).split("train"), Augment()
    elif request.param == "volumes":
        split, augment = arrays(tmp_path, (5, 6, 7)), replace(PAPER, rand_augment=False)
    else:
        shape, canvas = ((9, 12, 3), None) if request.param == "photos" else ((6, 6), "dynamic")
        split, augment = arrays(tmp_path, shape, canvas=canvas), PAPER
    return TrainBatches(split, batch_size=7, seed=3, augment=augment)


def equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_any_rows_equal_the_same_rows_of_the_whole_batch(batches):
    @settings(max_examples=15)
    @given(st.integers(0, 10**7), st.integers(0, 7), st.integers(0, 7))
    def check(step, start, stop):
        assert equal(batches.get(step, slice(start, stop)), [part[start:stop] for part in batches.get(step)])

    check()


def test_a_batch_depends_on_seed_and_step_alone(batches):
    state = torch.get_rng_state()
    run = list(batches.stream(0, 4))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    resumed = pickle.loads(pickle.dumps(batches))  # as a spawned worker gets it
    assert all(equal(resumed.get(step), run[step]) for step in (3, 0, 2))
    assert not equal(run[0], run[1])
    resumed.sampler.seed += 1
    assert not equal(resumed.get(3), run[3])


def test_workers_change_nothing(batches):
    state = torch.get_rng_state()
    loaded = list(batches.stream(2, 6, rows=slice(3, 7), workers=2))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(equal(batch, batches.get(step, slice(3, 7))) for step, batch in zip(range(2, 6), loaded, strict=True))


def test_a_workers_error_is_still_one_line(tmp_path, write_images, refused):
    write_images(tmp_path, "train/a/0.png", "train/b/0.png", "val/a/0.png")
    batches = TrainBatches(open_data(tmp_path).split("train"), batch_size=2, seed=0, augment=Augment(flip=True))
    (tmp_path / "train/b/0.png").write_bytes(b"")
    others = set(multiprocessing.active_children())
    refused(lambda: list(batches.stream(0, 2, workers=1)), "b/0.png is empty")
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker cannot tell who sent a signal")
def test_workers_outlive_a_signal_to_the_job_but_not_their_parents(tmp_path, monkeypatch):
    # A worker may have threads from before it is set up, as when it collects its parent's garbage.
    early = lambda count: threading.Thread(target=threading.Event().wait, daemon=True).start()  # noqa: E731
    monkeypatch.setattr(torch, "set_num_threads", early)
    others = set(multiprocessing.active_children())
    stream = TrainBatches(arrays(tmp_path, (6, 6)), batch_size=2, seed=0).stream(0, 20, workers=1)
    next(stream)
    [worker] = set(multiprocessing.active_children()) - others
    for number in (signal.SIGINT, signal.SIGTERM):
        assert os.system(f"kill -{number:d} {worker.pid}") == 0  # from a process that is not its parent
    assert len([next(stream) for _ in range(10)]) == 10
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


def test_each_epoch_is_every_example_once_in_a_new_order(tmp_path):
    split = arrays(tmp_path, (6, 6))
    for batch_size in (3, 15):
        batches = TrainBatches(split, batch_size=batch_size, seed=0)
        inputs, labels = map(torch.cat, zip(*batches.stream(0, 30 // batch_size), strict=True))
        assert torch.equal(labels.view(3, 10).sort().values, torch.arange(10).expand(3, 10))
        assert len(labels.view(3, 10).unique(dim=0)) == 3
        assert torch.equal(inputs, split.examples(labels.tolist())[0])


def test_flip_mirrors_about_half(tmp_path):
    split = arrays(tmp_path, (6, 8))
    inputs, labels = TrainBatches(split, batch_size=100, seed=0, augment=Augment(flip=True)).get(0)
    plain = split.examples(labels.tolist())[0]
    same, mirrored = ((inputs == other).flatten(1).all(1) for other in (plain, plain.flip(-1)))
    assert (same ^ mirrored).all()
    assert 35 < mirrored.sum() < 65


@pytest.mark.parametrize("augment", [Augment(crop=True), Augment(rand_augment=True)])
def test_augmentations_differ_between_copies_of_an_image(tmp_path, augment):
    inputs, _ = TrainBatches(arrays(tmp_path, (16, 16, 3)), batch_size=40, seed=0, augment=augment).get(0)
    assert len(inputs.unique(dim=0)) > 30


def test_random_boxes_have_the_usual_areas_and_ratios():
    random = np.random.default_rng(0)
    boxes = [random_box((500, 500), (224, 224), random) for _ in range(500)]
    heights, widths = np.array([[edge.stop - edge.start for edge in box] for box in boxes]).T
    assert 0.079 < (heights * widths).min() / 500**2 < 0.1 < 0.9 < (heights * widths).max() / 500**2 <= 1
    assert 0.74 < (widths / heights).min() < 0.78 < 1.3 < (widths / heights).max() < 1.35


@pytest.mark.parametrize("augment", [Augment(mixup=0.8), Augment(cutmix=1.0)])
@pytest.mark.parametrize("size", [(9, 12), (5, 6, 7)])
def test_soft_targets_are_each_classs_share_of_the_input(augment, size):
    labels, random = torch.tensor([2, 0, 1, 1]), np.random.default_rng(0)
    inputs = torch.eye(3)[labels].view(4, 3, *[1] * len(size)).expand(4, 3, *size)  # a channel for each class
    shares = set()
    for _ in range(10):
        blend, targets = mixed(inputs, torch.eye(3)[labels], augment, random)
        torch.testing.assert_close(blend.flatten(2).mean(2), targets)
        assert ((blend == 0) | (blend == 1)).all() == bool(augment.cutmix)
        shares.add(targets[0, 0].item())
    assert len(shares) > 5


def test_impossible_batches_are_refused(tmp_path, refused):
    (tmp_path / "a.txt").write_text("a short text of some kind")
    text = open_data(tmp_path / "a.txt").split("train")
    refused(lambda: TrainBatches(text, batch_size=2, seed=0), "a.txt", "--context")
    refused(lambda: TrainBatches(text, batch_size=2, seed=0, augment=PAPER), "augmentation is for images", "a.txt")
    refused(lambda: TrainBatches(arrays(tmp_path, (5, 6, 7)), batch_size=2, seed=0, augment=PAPER), "rand_augment")
    refused(lambda: Augment(mixup=float("nan")), "mixup")
    refused(lambda: DataOptions(context=10**9), "context", "16,777,216")
    refused(lambda: DataOptions(val_fraction=10), "val_fraction")
    refused(lambda: DataOptions(image_size=(0,)), "image_size")
