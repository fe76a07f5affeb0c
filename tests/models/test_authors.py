import json

import pytest
import torch
from safetensors import safe_open
from torch.testing import assert_close

from translution import from_authors, load, save


def read(path):
    with safe_open(path, "pt") as file:
        keys = file.keys()
        state = {key.removeprefix("state."): file.get_tensor(key) for key in keys if key.startswith("state.")}
        return state, json.loads(file.metadata()["arguments"]), file.get_tensor("input"), file.get_tensor("logits")


@pytest.fixture
def example(shared):
    return lambda name: read(shared / "authors-models" / f"{name}.safetensors")


def run(model, x):
    return model.double()(x.double() if x.is_floating_point() else x)


def test_every_file_gives_the_authors_logits(shared):
    errors = {}
    for path in sorted((shared / "authors-models").glob("*.safetensors")):
        state, arguments, x, logits = read(path)
        errors[path.stem] = (run(from_authors(state, **arguments), x) - logits).abs().max().item()
    assert len(errors) >= 37
    assert {name: error for name, error in errors.items() if not error < 1e-6} == {}


@pytest.mark.parametrize("name", ["vit-hybrid-full-kv", "vit-attention-rope", "gpt-alpha-qkv-october"])
def test_a_training_scripts_checkpoint_converts_saves_and_is_left_alone(example, name, tmp_path):
    state, arguments, x, logits = example(name)
    wrapped = {f"module.{key}": value.clone() for key, value in state.items()}
    model = from_authors({"epoch": 3, "state_dict": wrapped}, **arguments)
    save(model, tmp_path)
    assert_close(run(load(tmp_path), x), logits, atol=1e-6, rtol=0)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_close(list(wrapped.values()), list(state.values()))


def test_a_missing_output_projection_is_the_identity(example):
    state, arguments, x, _ = example("gpt-alpha-qkv")
    bare = {key: value for key, value in state.items() if "to_out" not in key}
    for key in state.keys() - bare.keys():
        state[key] = torch.eye(16) if key.endswith("weight") else torch.zeros(16)
    arguments["heads"] = 1
    assert_close(from_authors(bare, **arguments)(x), from_authors(state, **arguments)(x))


def test_rope_that_the_authors_never_applied_stays_off(example):
    state, arguments, x, logits = example("vit-full-v")
    state["translution.layers.0.0.rope.cos_cached"] = torch.ones(1, 2, 3, 8)
    with pytest.warns(UserWarning, match="never applies"):
        assert_close(run(from_authors(state, **arguments), x), logits, atol=1e-6, rtol=0)


def test_a_hybrid_gpt_that_read_the_future_is_refused(example):
    state, arguments, _, _ = example("gpt-full-qkv")
    state = {key: value for key, value in state.items() if ".1.0." not in key}
    state |= {
        key: value for key, value in example("gpt-attention")[0].items() if ".1.0." in key and "causal" not in key
    }
    with pytest.raises(ValueError, match=r"block 1 .* no causal mask.*reading the future"):
        from_authors(state, **arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"revision": "2025"}, "revision must be one of '2025-10', '2025-12'"),
        ({"revision": "2025-10"}, "always has q, k and v tables, but this has kv"),
        ({"heads": 3}, "cannot be split among heads=3"),
        ({"image_size": None}, "give the image_size and patch_size"),
        ({"image_size": (8, 9)}, r"does not fit .*image_size=\(8, 9\).*k_table is \(18, 4, 4\), expected \(38, 4, 4\)"),
        ({"patch_size": 5}, "hold 12 values"),
    ],
)
def test_wrong_arguments_are_named(example, changes, message):
    state, arguments, _, _ = example("vit-alpha-kv")
    with pytest.raises(ValueError, match=message):
        from_authors(state, **arguments | changes)


def test_missing_and_stray_keys_are_named(example):
    state, arguments, _, _ = example("gpt-attention")
    with pytest.raises(ValueError, match=r"such as extra\.weight"):
        from_authors(state | {"extra.weight": torch.ones(1)}, **arguments)
    del state["output_head.weight"]
    with pytest.raises(ValueError, match=r"it has no output_head\.weight"):
        from_authors(state, **arguments)


def test_other_things_are_refused():
    with pytest.raises(ValueError, match="neither cls_token nor wte"):
        from_authors(torch.nn.Linear(2, 2).state_dict(), revision="2025-12", heads=1)
    with pytest.raises(TypeError, match="expected a state dict, got str"):
        from_authors("checkpoint.pth.tar", revision="2025-12", heads=1)
