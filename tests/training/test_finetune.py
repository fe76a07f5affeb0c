import pytest
import torch

from training import tiny
from translution import create_model, load, resize, save
from translution.inference.evaluation import evaluate
from translution.training.loop import train

# So low a rate that the weights stay what they started as.
STILL = {"steps": 1, "lr": 1e-20, "batch_size": 2, "quiet": True, "device": "cpu"}


@pytest.fixture(scope="module")
def base(arrays, tmp_path_factory):
    out = tmp_path_factory.mktemp("base")
    train(arrays, out, **tiny.IMAGES, lr=1e-2)
    return out


def test_a_run_starts_from_the_saved_weights_and_may_repeat_their_flags(base, arrays, tmp_path):
    result = train(arrays, tmp_path, init=base, **STILL, **tiny.MODEL, model="vit-a", patch_size=4, dropout=0.1)
    assert result == pytest.approx(evaluate(base, arrays))
    tiny.assert_same_weights(tmp_path, base, 1e-12)
    assert load(tmp_path).config.dropout == 0.1


@pytest.mark.parametrize(("options", "mode"), [({}, "interpolate"), ({"canvas": "dynamic"}, "extend")])
def test_tables_are_resized_for_another_image_size(options, mode, base, arrays, tmp_path):
    train(arrays, tmp_path, init=base, image_size=(12, 16), **STILL, **options)
    expected = resize(load(base), image_size=(12, 16), mode=mode).state_dict()
    torch.testing.assert_close(tiny.weights(tmp_path), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("names", [("x", "y"), ("x", "y", "z")])
def test_other_classes_get_a_new_head(names, base, tmp_path):
    train(tiny.write_folders(tmp_path / "photos", names), tmp_path / "run", init=base, **STILL)
    old, new = tiny.weights(base), tiny.weights(tmp_path / "run")
    assert len(new["head.bias"]) == len(names)
    changed = {key for key in old if not torch.allclose(old[key][:2], new[key][:2])}
    assert changed == {"head.weight", "head.bias"}


def test_a_plain_saved_language_model_keeps_its_context_unless_told(text, tmp_path):
    save(create_model("gpt-a", **tiny.MODEL, context=6, vocab=256), tmp_path / "model")
    train(text, tmp_path / "same", init=tmp_path / "model", **STILL)
    tiny.assert_same_weights(tmp_path / "same", tmp_path / "model", 1e-12)
    train(text, tmp_path / "longer", init=tmp_path / "same", context=160, **STILL)
    assert load(tmp_path / "longer").config.context == 160
    save(create_model("gpt-a", **tiny.MODEL, context=6, vocab=300), tmp_path / "model")
    with pytest.raises(ValueError, match="vocab 300, but the data has 256; check --tokenizer"):
        train(text, tmp_path / "other", init=tmp_path / "model", **STILL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 16}, "dim 16 was asked for, but .* has 8"),
        ({"mixer": "translution"}, "mixer translution was asked for, but .* has alpha:rank=2"),
        ({"model": "vit-b"}, "dim 192 was asked for"),
        ({"channels": 3}, "channels 1, but the data has 3"),
    ],
)
def test_flags_that_contradict_the_saved_model_are_refused(options, message, base, arrays, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(arrays, tmp_path, init=base, **STILL, **options)


def test_a_run_cannot_overwrite_the_model_that_it_starts_from(base, arrays):
    with pytest.raises(ValueError, match="a folder of its own"):
        train(arrays, base, init=base, overwrite=True, **STILL)
