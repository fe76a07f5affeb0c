import errno
import itertools
import json
import shutil
import signal

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from training import tiny
from training.tiny import history, interrupt
from translution import create_model, load, save
from translution.models import storage
from translution.runs import folder
from translution.runs.folder import read_log
from translution.training import loop
from translution.training.loop import train
from translution.training.saving import checkpoint

OPTIONS = tiny.NOISY | {"eval_every": 2}


@pytest.fixture(scope="module")
def whole(arrays, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    train(arrays, out, **OPTIONS)
    return out


@pytest.fixture(scope="module")
def whole_on_one_thread(arrays, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert tiny.finish(tiny.start(train, arrays, out, **OPTIONS)) == 0
    return out


@pytest.fixture
def halfway(arrays, tmp_path):
    interrupt(arrays, tmp_path / "run", 3, **OPTIONS)
    return tmp_path / "run"


@pytest.mark.parametrize(("step", "number"), [(0, signal.SIGINT), (3, signal.SIGINT), (4, signal.SIGTERM)])
def test_a_signal_saves_first_and_the_resumed_run_is_bit_equal(step, number, arrays, whole, tmp_path):
    handler = signal.getsignal(number)
    interrupt(arrays, tmp_path, step, number, **OPTIONS)
    assert signal.getsignal(number) == handler
    saved = load_file(tmp_path / "checkpoint.safetensors")
    assert all(
        torch.equal(value, saved[f"weight.{key}"]) for key, value in load(tmp_path / "last").state_dict().items()
    )
    train(arrays, tmp_path, **OPTIONS, resume=True)
    tiny.assert_same_weights(tmp_path, whole)
    torch.testing.assert_close(load(tmp_path).state_dict(), load(whole).state_dict(), rtol=0, atol=0)
    assert history(tmp_path) == history(whole)
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_a_signal_during_the_last_validation_loses_no_step(arrays, whole, tmp_path, monkeypatch):
    rate = loop.rate
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="after step 6 "):
        patch.setattr(loop, "rate", lambda *a: (a[0] == 5 and signal.raise_signal(signal.SIGTERM)) or rate(*a))
        train(arrays, tmp_path, **OPTIONS)
    tiny.assert_same_weights(tmp_path, whole)
    train(arrays, tmp_path, **OPTIONS, resume=True)
    assert history(tmp_path) == history(whole)


def test_a_text_run_of_the_full_mixer_resumes_bit_equal_twice(text, tmp_path):
    options = tiny.TEXT | {"mixer": "translution", "dropout": 0.1, "accumulate": 2, "resume": True}
    train(text, tmp_path / "whole", **options)
    for step in (1, 5):
        interrupt(text, tmp_path / "run", step, **options)
    train(text, tmp_path / "run", **options)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_job_with_workers_resumes_bit_equal_after_a_signal_to_all(number, arrays, whole_on_one_thread, tmp_path):
    options = OPTIONS | {"workers": 2}
    status = tiny.finish(tiny.start(tiny.train_until_signal, arrays, tmp_path, 3, number, **options))
    assert status == (-number if number == signal.SIGKILL else 128 + number)
    assert load(tmp_path).config.classes == 3
    assert tiny.finish(tiny.start(train, arrays, tmp_path, **options, resume=True)) == 0
    tiny.assert_same_weights(tmp_path, whole_on_one_thread)
    assert history(tmp_path) == history(whole_on_one_thread)


@pytest.mark.slow
def test_a_kill_before_any_write_resumes_bit_equal(arrays, whole_on_one_thread, tmp_path):
    for count in itertools.count(1):
        out = tmp_path / str(count)
        status = tiny.finish(tiny.start(tiny.train_until_operation, arrays, out, count, **OPTIONS))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        if (out / "model.safetensors").exists():
            load(out)
        assert tiny.finish(tiny.start(train, arrays, out, **OPTIONS, resume=True)) == 0
        tiny.assert_same_weights(out, whole_on_one_thread)
        assert history(out) == history(whole_on_one_thread)
    assert count > 25


def test_a_log_line_cut_short_is_dropped(arrays, whole, halfway):
    with (halfway / "log.jsonl").open("a") as log:
        log.write('{"step": 4, "split": "train", "loss": 1.0}\n{"step": 5, "spl')
    assert read_log(halfway)[-1]["step"] == 4
    train(arrays, halfway, **OPTIONS, resume=True)
    assert history(halfway) == history(whole)


@pytest.mark.parametrize("writer", [storage, checkpoint])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(writer, arrays, whole, halfway, monkeypatch):
    def die_halfway(tensors, path, metadata):
        path.write_bytes(b"\x10" * 100)
        raise SafetensorError(OSError(errno.ENOSPC, "No space left on device"))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"safetensors.*No space left"):
        patch.setattr(writer, "save_file", die_halfway)
        train(arrays, halfway, **OPTIONS, resume=True)
    load(halfway)
    assert {path.name for path in halfway.rglob("*") if path.is_dir()} == {"best", "last"}
    train(arrays, halfway, **OPTIONS, resume=True)
    tiny.assert_same_weights(halfway, whole)


def test_resuming_a_finished_run_changes_nothing(arrays, whole):
    before = tiny.snapshot(whole)
    assert train(arrays, whole, **OPTIONS, resume=True) == folder.read_run(whole)["result"]
    assert tiny.snapshot(whole) == before


def test_a_run_is_replaced_only_when_asked_and_other_files_stay(arrays, halfway):
    (halfway / "notes.txt").write_text("mine")
    before = tiny.snapshot(halfway)
    with pytest.raises(FileExistsError, match=r"already holds a run.*--resume.*--overwrite"):
        train(arrays, halfway, **OPTIONS)
    with pytest.raises(ValueError, match="nonsense"):
        train(arrays, halfway, **OPTIONS | {"mixer": "nonsense"}, overwrite=True)
    assert tiny.snapshot(halfway) == before
    train(arrays, halfway, **OPTIONS | {"dim": 4, "steps": 1}, overwrite=True)
    assert load(halfway).config.dim == 4
    assert len(read_log(halfway)) == 2
    assert (halfway / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("resume", [False, True])
def test_a_saved_model_is_not_overwritten(resume, arrays, tmp_path):
    save(create_model("gpt-a", **tiny.MODEL, context=4, vocab=5), tmp_path)
    before = tiny.snapshot(tmp_path)
    with pytest.raises(FileExistsError, match=r"model\.safetensors but no run"):
        train(arrays, tmp_path, **OPTIONS, resume=resume)
    assert tiny.snapshot(tmp_path) == before


def test_two_trainings_cannot_share_a_folder(arrays, halfway):
    with folder.locked(halfway), pytest.raises(OSError, match="another process is training"):
        train(arrays, halfway, **OPTIONS, resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5, "seed": 1}, "--lr was 0.001, now 0.5; --seed was 0, now 1"),
        ({"steps": 9}, "--steps was 6, now 9"),
        ({"mixer": "attention"}, "--mixer was alpha:rank=2, now attention"),
        ({"patch_size": 2}, "--patch-size was 4x4, now 2x2"),
        ({"flip": False}, "--flip was True, now False"),
        ({"image_size": 12}, "--image-size was unset, now 12"),
    ],
)
def test_changed_options_are_named(change, message, arrays, halfway):
    before = tiny.snapshot(halfway)
    with pytest.raises(ValueError, match=message):
        train(arrays, halfway, **OPTIONS | change, resume=True)
    assert tiny.snapshot(halfway) == before


def test_changed_data_is_named_but_moved_data_and_other_settings_are_fine(arrays, whole, halfway, tmp_path):
    with pytest.raises(ValueError, match=r"the train data was 20 images, \w+, now 20 images"):
        train(tiny.write_arrays(tmp_path / "other.npz", seed=1), halfway, **OPTIONS, resume=True)
    moved = shutil.copy(arrays, tmp_path / "moved.npz")
    run = shutil.move(halfway, tmp_path / "elsewhere")
    train(moved, run, **OPTIONS | {"checkpoint_every": 1, "eval_every": 0}, activation_checkpointing=True, resume=True)
    tiny.assert_same_weights(run, whole)


def test_damaged_foreign_and_newer_files_are_named(arrays, halfway):
    path = halfway / "checkpoint.safetensors"
    good = path.read_bytes()
    header = {"format": "translution-checkpoint", "version": "1", "step": "3", "seconds": "1"}
    for damage, message in [
        (lambda: path.write_bytes(good[: len(good) // 2]), "is truncated"),
        (lambda: torch.save({"step": 3}, path), "is not a safetensors file"),
        (lambda: save_file({"x": torch.zeros(1)}, path), "is not a translution checkpoint"),
        (lambda: save_file({"x": torch.zeros(1)}, path, header | {"version": "2"}), "version 2"),
        (lambda: save_file({"x": torch.zeros(1)}, path, header), "is not this run's"),
    ]:
        damage()
        with pytest.raises(ValueError, match=rf"checkpoint\.safetensors.*{message}"):
            train(arrays, halfway, **OPTIONS, resume=True)
    path = halfway / "run.json"
    for content, message in [
        (json.dumps(json.loads(path.read_bytes()) | {"version": 3}), "version 3"),
        ("{", "truncated"),
    ]:
        path.write_text(content)
        with pytest.raises(ValueError, match=rf"run\.json.*{message}"):
            train(arrays, halfway, **OPTIONS, resume=True)
