"""A run's files are checked before they are trusted, and an old run outlives a new one that fails."""

import itertools
import os
import shutil
import signal

import pytest

from training import tiny
from translution import evaluate, load, train
from translution.training import loop, memory

OPTIONS = tiny.NOISY | {"eval_every": 2}


@pytest.fixture(scope="module")
def runs(arrays, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train(arrays, root / "whole", **OPTIONS)
    tiny.interrupt(arrays, root / "halfway", 3, **OPTIONS)
    return root


@pytest.fixture
def halfway(runs, tmp_path):
    return shutil.copytree(runs / "halfway", tmp_path / "run")


def zero_the_end(path, count):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))


@pytest.mark.parametrize("count", [4, 2000])
def test_a_checkpoint_with_zeroed_bytes_is_refused_and_the_advice_works(count, arrays, halfway, tmp_path):
    zero_the_end(halfway / "checkpoint.safetensors", count)
    before = tiny.weights(halfway)
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged.*--init.*--overwrite"):
        train(arrays, halfway, **OPTIONS, resume=True)
    assert all(value.equal(before[key]) for key, value in tiny.weights(halfway).items())
    assert train(arrays, tmp_path / "new", init=halfway, steps=1, quiet=True)["examples"] == 9


def test_weights_with_zeroed_bytes_are_refused_and_a_resume_restores_them(arrays, runs, halfway):
    zero_the_end(halfway / "model.safetensors", 400)
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load(halfway)
    train(arrays, halfway, **OPTIONS, resume=True)
    tiny.assert_same_weights(halfway, runs / "whole")


def test_resume_without_the_checkpoint_spares_the_weights(arrays, halfway):
    (halfway / "checkpoint.safetensors").unlink()
    before = tiny.snapshot(halfway)
    with pytest.raises(FileNotFoundError, match=f"is gone.*--init {halfway}"):
        train(arrays, halfway, **OPTIONS, resume=True)
    assert tiny.snapshot(halfway) == before


@pytest.mark.parametrize("junk", [b"\0\0\0\0", b'{"step": 1, "spl', b"\xff\xfe", b"[1]"])
def test_resume_carries_on_past_a_damaged_line_of_the_log(junk, arrays, runs, halfway):
    first, *rest = (halfway / "log.jsonl").read_bytes().splitlines(keepends=True)
    (halfway / "log.jsonl").write_bytes(b"".join([first, junk + b"\n", *rest]))
    train(arrays, halfway, **OPTIONS, resume=True)
    assert tiny.history(halfway) == tiny.history(runs / "whole")


@pytest.mark.parametrize("name", ["data.json", "best/best.json", "config.json"])
def test_resume_carries_on_past_a_truncated_file(name, arrays, runs, halfway):
    os.truncate(halfway / name, 40)
    if name == "data.json":
        with pytest.raises(ValueError, match=r"data\.json"):
            evaluate(halfway, arrays)
    train(arrays, halfway, **OPTIONS, resume=True)
    assert evaluate(halfway, arrays) == evaluate(runs / "whole", arrays)
    assert evaluate(halfway / "best", arrays) == evaluate(runs / "whole/best", arrays)


def test_a_full_disk_under_the_log_is_one_line_with_the_file_and_the_cause(arrays, tmp_path, cli):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        options = tiny.IMAGES | {"steps": 60, "log_every": 1, "eval_every": 0}
        shown = cli("train", arrays, "--out", tmp_path, *tiny.flags(options), status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert shown.err == f"translution: error: could not write {tmp_path / 'log.jsonl'}: File too large\n"


def test_a_run_that_cannot_fit_is_refused_before_it_overwrites(halfway, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 2**34)
    photos, before = tiny.write_folders(tmp_path / "photos"), tiny.snapshot(halfway)
    with pytest.raises(MemoryError, match="--batch-size"):
        train(photos, halfway, **tiny.MODEL, image_size=2048, batch_size=4096, overwrite=True, quiet=True)
    assert tiny.snapshot(halfway) == before


def test_the_old_run_stays_until_the_new_one_has_saved(arrays, halfway, monkeypatch):
    before = tiny.snapshot(halfway), tiny.snapshot(halfway / "best")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "rate", lambda step, *_: 1 / (4 - step))
        train(arrays, halfway, **tiny.IMAGES | {"dim": 4}, eval_every=1, overwrite=True)
    assert (tiny.snapshot(halfway), tiny.snapshot(halfway / "best")) == before
    train(arrays, halfway, **tiny.NOISY | {"dim": 4}, overwrite=True)
    assert load(halfway).config.dim == load(halfway / "best").config.dim == 4
    assert [record["step"] for record in tiny.history(halfway)] == [1, 2, 3, 4, 5, 6, 6]


@pytest.mark.slow
def test_a_kill_while_overwriting_leaves_one_run_or_the_other(arrays, runs, tmp_path):
    new, kept = OPTIONS | {"seed": 1, "steps": 3}, []
    assert tiny.finish(tiny.start(train, arrays, tmp_path / "new", **new)) == 0
    for count in itertools.count(1):
        out = shutil.copytree(runs / "whole", tmp_path / str(count))
        status = tiny.finish(tiny.start(tiny.train_until_operation, arrays, out, count, **new, overwrite=True))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        kept.append(not (out / ".next-saved").exists() and tiny.snapshot(out) == tiny.snapshot(runs / "whole"))
        if not kept[-1]:
            assert tiny.finish(tiny.start(train, arrays, out, **new, resume=True)) == 0
            tiny.assert_same_weights(out, tmp_path / "new")
            tiny.assert_same_weights(out / "best", tmp_path / "new/best")
    assert kept == sorted(kept, reverse=True)
    assert 5 < sum(kept) < len(kept) - 5
