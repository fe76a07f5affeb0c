import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from training import tiny
from translution import create_model, load
from translution.data.patches import choose_patch
from translution.memory import in_bytes
from translution.training import loop, memory
from translution.training.loop import train
from translution.training.presets import from_keywords
from translution.training.setup import make_setup


@pytest.mark.parametrize(
    ("size", "patch"),
    [((28, 28), (4, 4)), ((32, 32), (4, 4)), ((84, 84), (12, 12)), ((224, 224), (28, 28)), ((28,) * 3, (7,) * 3)],
)
def test_usual_sizes_get_the_usual_patches(size, patch):
    assert choose_patch(size) == (patch, size)


@given(st.lists(st.integers(1, 600), min_size=2, max_size=3))
def test_any_size_gets_a_patch_that_divides_a_size_close_by(size):
    patch, fitted = choose_patch(tuple(size))
    assert all(f > 0 and f % p == 0 and abs(f - s) <= p / 2 for s, p, f in zip(size, patch, fitted, strict=True))
    assert math.prod(fitted) / math.prod(patch) <= 600


def test_the_data_alone_decides_a_model(arrays, text, tmp_path):
    setup = make_setup(arrays, from_keywords())
    assert (setup.config.family, setup.config.classes, setup.steps, setup.batch_size) == ("vit", 3, 1000, 64)
    assert {mixer.name for mixer in setup.config.mixers} == {"alpha"}
    assert make_setup(text, from_keywords()).config.vocab == 256
    assert (
        make_setup(tiny.write_arrays(tmp_path / "volumes.npz", size=(8, 8, 8)), from_keywords()).config.grid == (4,) * 3
    )
    awkward = make_setup(tiny.write_arrays(tmp_path / "primes.npz", size=(37, 53)), from_keywords())
    assert awkward.config.image_size == (36, 54)
    assert "36x54" in awkward.notes[-1]
    with pytest.raises(ValueError, match="no patch size suits images of 97x97; use --image-size 96x96"):
        make_setup(arrays, from_keywords(image_size=97))


def test_epochs_become_steps(arrays):
    assert make_setup(arrays, from_keywords(epochs=2.5, batch_size=6)).steps == 10
    assert make_setup(arrays, from_keywords(epochs=3, batch_size=6, epoch_size=60)).steps == 30


def test_presets_hold_the_papers_recipes_and_keywords_override_them(arrays, text):
    setup = make_setup(arrays, from_keywords(preset="imagenet"))
    assert (setup.config.grid, setup.batch_size, setup.steps, setup.options.recipe.lr) == ((4, 4), 256, 300, 3e-4)
    assert make_setup(arrays, from_keywords(preset="mnist")).config.grid == (7, 7)
    assert make_setup(text, from_keywords(preset="openwebtext", tokenizer="bytes")).steps == 300 * 32_000 // 8
    # 1e-3 and False are the plain defaults, and must still count as given.
    options = from_keywords(preset="imagenet", lr=1e-3, flip=False, steps=5)
    assert (options.recipe.lr, options.recipe.steps, options.recipe.epochs) == (1e-3, 5, None)
    assert (options.augmentation.flip, options.augmentation.crop) == (False, True)


@pytest.mark.parametrize("preset", ["mnist", "imagenet", "openwebtext"])
def test_each_preset_takes_a_short_run_on_files_of_its_layout(preset, arrays, tmp_path):
    data, extra = arrays if preset == "mnist" else tmp_path / "data", {}
    for split in ("train", "val"):
        if preset == "imagenet":
            tiny.write_folders(data / split, names=("n01440764", "n01443537"), each=2)
        elif preset == "openwebtext":
            data.mkdir(exist_ok=True)
            np.arange(49_857, 50_257, dtype="<u2").tofile(data / f"{split}.bin")
            extra = {"tokenizer": "ids:50257"}  # GPT-2's ids, without its download
    result = train(data, tmp_path / "run", preset=preset, steps=2, batch_size=2, quiet=True, **tiny.MODEL, **extra)
    assert math.isfinite(result["loss"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 4}, "no option 'batchsize'; did you mean 'batch_size'"),
        ({"epochs": 2}, "both steps"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": None, "epochs": 1e300}, "more than the limit"),
        ({"lr": math.nan}, "lr must be finite"),
        ({"lr": "1e-3"}, "lr must be a number"),
        ({"warmup": 100}, "share of the steps"),
        ({"precision": "float16"}, "'float32', 'bfloat16'"),
        ({"preset": "cifar"}, "'mnist', 'imagenet'"),
        ({"accumulate": 7}, "must be at least 7"),
        ({"device": "cuda:99"}, "not available; this machine has cpu"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"model": "gpt-a"}, "stripes.npz"),
        ({"model": "resnet"}, "'vit-a'"),
        ({"patch_size": 3}, "not a multiple"),
        ({"resume": True, "overwrite": True}, "give one of them"),
    ],
)
def test_bad_options_are_named_before_anything_is_written(options, message, arrays, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        train(arrays, tmp_path / "run", **tiny.IMAGES | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{"flip": True}, {"stem": "linear"}, {"context": 5000}])
def test_options_that_do_not_suit_a_text_leave_no_folder(options, text, tmp_path):
    with pytest.raises(ValueError, match=r"is for images|too short"):
        train(text, tmp_path / "run", **tiny.TEXT | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("stem", ["linear", "polyphase", "polyphase-conv"])
def test_the_stem_reaches_the_saved_model(stem, arrays, tmp_path):
    train(arrays, tmp_path, **tiny.IMAGES, stem=stem)
    assert load(tmp_path).config.stem == stem


def test_training_that_cannot_fit_is_refused_before_allocation(arrays, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "materialise", None)
    # The weights alone, 2 GB, would fit.
    for module in ("translution.models.memory", "translution.training.memory"):
        monkeypatch.setattr(f"{module}.free_memory", lambda device: 4 * 10**9)
    with pytest.raises(MemoryError, match=r"needs 7\.8 GB to train with AdamW.*mixer 'alpha'"):
        train(arrays, tmp_path / "run", model="vit-a", mixer="translution", image_size=224, patch_size=16, device="cpu")
    with pytest.raises(MemoryError, match=r"100,000 examples at once.*--accumulate"):
        train(arrays, tmp_path / "run", model="vit-a", batch_size=100_000, device="cpu")
    assert not (tmp_path / "run").exists()


def test_the_bound_on_activations_is_a_lower_one():
    model = create_model("gpt-a", mixer="attention", dim=16, depth=3, heads=2, context=12, vocab=20)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        logits = model(torch.zeros(50, 12, dtype=torch.long))
    assert logits.requires_grad
    assert sum(kept.values()) / 3 < memory.activation_bytes(model, 50, from_keywords()) < sum(kept.values())


def test_the_documented_memory_table_is_what_the_formula_gives():
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `((?:vit|gpt)-\w+)`, (patch|context) (\d+) \| (.*) \|$", page, re.MULTILINE)
    assert len(rows) >= 5
    for name, option, size, cells in rows:
        sizes = {"patch_size" if option == "patch" else option: int(size)}
        model = create_model(name, mixer="translution", device="meta", **sizes)
        count = sum(parameter.numel() for parameter in model.parameters())
        assert cells.split(" | ") == [f"{count:,}", *(in_bytes(memory.state_bytes(model, n)) for n in (1, 8, 64))]
