import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from models.tiny import gpt, ids, images, vit
from translution import AlphaTranslution, load, save
from translution.models import storage

EXAMPLES = Path(__file__).parent / "saved"


def same(a, b):
    return a.config == b.config and all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_saved_model_comes_back_the_same(tmp_path, dtype):
    folder = tmp_path / "new" / "模型 1"
    mixer = "alpha:rank=2,sharing=clipxnone,radius=1xnone+attention"
    for model, x in [(vit(mixer, dtype=dtype, stem="linear"), images().to(dtype)), (gpt(dtype=dtype), ids())]:
        save(model, str(folder))
        loaded = load(folder)
        assert same(loaded, model) and torch.equal(loaded(x), model(x))
        assert not loaded.training and all(p.requires_grad for p in loaded.parameters())
        assert names(folder) == ["config.json", "model.safetensors"]
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    assert {p.dtype for p in load(folder, dtype=torch.float16).parameters()} == {torch.float16}


@pytest.mark.parametrize("name", ["vit", "gpt", "encoder"])
def test_version_1_examples_still_give_their_logits(name, tmp_path):
    model, expected = load(EXAMPLES / name), load_file(EXAMPLES / name / "expected.safetensors")
    assert_close(model(expected["input"]), expected["logits"])
    save(model, tmp_path)
    assert (tmp_path / "config.json").read_text() == (EXAMPLES / name / "config.json").read_text()


def test_a_later_change_of_default_alters_no_saved_model(tmp_path, monkeypatch):
    model = gpt("alpha")
    save(model, tmp_path)
    for key, value in {"rank": 3, "rope": True, "relative": "kv", "max_distance": 2}.items():
        monkeypatch.setitem(AlphaTranslution.__init__.__kwdefaults__, key, value)
    assert same(load(tmp_path), model)


def test_the_backend_is_never_saved(tmp_path):
    model = gpt("alpha:backend=reference+translution", backend="torch")
    assert [mixer.backend for mixer in model.mixers] == ["reference", "torch"]
    save(model, tmp_path)
    assert "backend" not in (tmp_path / "config.json").read_text()
    assert [mixer.backend for mixer in load(tmp_path).mixers] == ["auto", "auto"]
    assert [mixer.backend for mixer in load(tmp_path, backend="torch").mixers] == ["torch", "torch"]


def test_wrapped_models_save_as_plain_ones(tmp_path):
    model, x = gpt(), ids()
    expected = model(x)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        save(torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager"), tmp_path)
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(load(tmp_path)(x), expected)


def test_a_full_disk_leaves_the_previous_model(tmp_path, monkeypatch):
    def half(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise SafetensorError("No space left on device")

    old = gpt()
    save(old, tmp_path)
    monkeypatch.setattr(storage, "save_file", half)
    with pytest.raises(OSError, match=r"model\.safetensors: No space left"):
        save(vit(), tmp_path)
    assert same(load(tmp_path), old) and names(tmp_path) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("failing", [1, 2, 3])
def test_a_failed_rename_leaves_the_previous_files(tmp_path, monkeypatch, failing):
    save(gpt(), tmp_path)
    before, replace, calls = {p.name: p.read_bytes() for p in tmp_path.iterdir()}, os.replace, []

    def flaky(source, target):
        calls.append(target)
        if len(calls) == failing:
            raise OSError("input/output error")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(OSError, match="input/output"):
        save(gpt("alpha:rank=2,rope=true"), tmp_path)
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == before


def test_a_kill_at_any_rename_leaves_one_whole_model_and_so_does_a_second(tmp_path, monkeypatch):
    # The first two have the same shapes, so a mix of their files would load without complaint.
    models, replace, copies = [gpt(), gpt("alpha:rank=2,rope=true"), vit()], os.replace, []

    def states_during_save(model, folder):
        """Copies of the folder as a kill just after each rename would leave it."""

        def copying(source, target):
            replace(source, target)
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))

        first = len(copies)
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", copying)
            save(model, folder)
        assert same(load(folder), model) and names(folder) == ["config.json", "model.safetensors"]
        return copies[first:]

    save(models[0], tmp_path / "run")
    for folder in states_during_save(models[1], tmp_path / "run"):
        survivor = load(folder)
        assert same(survivor, models[0]) or same(survivor, models[1])
        for later in map(load, states_during_save(models[2], folder)):
            assert same(later, survivor) or same(later, models[2])
    assert len(copies) >= 9


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    model = gpt()
    save(model, tmp_path)
    loaded, path = load(tmp_path), tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert same(loaded, model)


def test_a_config_saved_by_an_editor_loads(tmp_path):
    model, path = gpt(), tmp_path / "config.json"
    save(model, tmp_path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert same(load(tmp_path), model)


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda f: truncate(f / "model.safetensors", -10), ValueError, "model.safetensors is truncated"),
        (lambda f: truncate(f / "model.safetensors", 0), ValueError, "model.safetensors is truncated"),
        (lambda f: torch.save({}, f / "model.safetensors"), ValueError, "not a safetensors file"),
        (lambda f: save_file({"w": torch.ones(1)}, f / "model.safetensors"), ValueError, "does not match.*is missing"),
        (lambda f: truncate(f / "config.json", 50), ValueError, "config.json is truncated"),
        (lambda f: (f / "config.json").write_text("[]"), ValueError, "not a translution model"),
        (lambda f: (f / "config.json").write_text('{"model_type": "gpt2"}'), ValueError, "not a translution model"),
        (lambda f: edit_config(f, version=2), ValueError, "version 2.*reads up to version 1.*upgrade"),
        (lambda f: edit_config(f, colour=1), ValueError, r"config.json: unknown option\(s\) for a gpt: colour"),
        (lambda f: edit_config(f, dim="wide"), ValueError, "config.json: dim must be an integer"),
        (lambda f: edit_config(f, mixers=[{"name": "mamba"}]), ValueError, "unknown mixer 'mamba'"),
        (lambda f: edit_config(f, mixers=[{"name": "alpha", "rank": 0}]), ValueError, "config.json: rank must be"),
        (lambda f: edit_config(f, vocab=10**7), ValueError, r"is \(23, 16\), expected \(10000000, 16\)"),
        (lambda f: (f / "model.safetensors").unlink(), FileNotFoundError, "it has no model.safetensors"),
        (shutil.rmtree, FileNotFoundError, "no such folder"),
    ],
)
def test_a_damaged_or_foreign_folder_is_named(tmp_path, damage, error, message):
    save(gpt(), tmp_path)
    damage(tmp_path)
    with pytest.raises(error, match=message):
        load(tmp_path)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    altered = vit()
    altered.head = torch.nn.Linear(16, 7)
    with pytest.raises(ValueError, match=r"head.weight is \(7, 16\), expected \(5, 16\)"):
        save(altered, tmp_path)
    with pytest.raises(ValueError, match="meta device"):
        save(vit(device="meta"), tmp_path)
    with pytest.raises(TypeError, match="got Linear"):
        save(altered.head, tmp_path)
    assert names(tmp_path) == []


def test_another_librarys_model_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(FileExistsError, match="another folder"):
        save(gpt(), tmp_path)
    assert names(tmp_path) == ["config.json"]
