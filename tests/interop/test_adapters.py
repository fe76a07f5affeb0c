import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import translution.hf  # noqa: F401
from translution import convert, load_adapter, save_adapter

STORED_V1 = Path(__file__).with_name("stored_v1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapter.safetensors"


def header(path):
    with safe_open(path, framework="pt") as file:
        return file.metadata()


def test_a_fresh_host_gives_the_same_logits(hosts, path, any_host):
    name, sharing = any_host, "clip" if "registers" in any_host else "none"
    model = hosts.trained(name, [f"alpha:rank=3,relative=kv,sharing={sharing}", "depthwise:rank=5,radius=2"])
    x = hosts.inputs(name)
    save_adapter(model, path)
    loaded = load_adapter(hosts.build(name), path, freeze=True)
    assert torch.equal(hosts.logits(loaded, x), hosts.logits(model, x))
    assert {key for key, p in loaded.named_parameters() if p.requires_grad} == set(hosts.added(model))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert-classifier", "vit"])
def test_version_1_gives_the_outputs_that_it_gave(hosts, name):
    """The release that wrote version 1 saved these adapters, and computed their outputs."""
    stored, model = load_file(STORED_V1 / "outputs.safetensors"), hosts.fixed(name)
    assert not torch.allclose(model(stored[f"{name}.input"]).logits, stored[name], atol=1e-4)
    load_adapter(model, STORED_V1 / f"{name}.safetensors")
    assert_close(model(stored[f"{name}.input"]).logits, stored[name])


def test_a_new_process_gives_the_same_logits(hosts, tmp_path, path):
    model = hosts.trained("gpt2")
    hosts.build("gpt2").save_pretrained(tmp_path)
    save_adapter(model, path)
    script = (
        "import sys, torch, transformers, translution\n"
        "model = translution.load_adapter(transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1]), sys.argv[2])\n"
        "print(model(torch.arange(2, 9)[None]).logits.tolist())"
    )
    out = subprocess.run([sys.executable, "-c", script, tmp_path, path], check=True, capture_output=True).stdout
    assert_close(torch.tensor(json.loads(out)), model(torch.arange(2, 9)[None]).logits)


def test_the_format_is_pinned(hosts, path):
    save_adapter(hosts.trained("gpt2", layers=[1]), path)
    metadata = header(path)
    options, weights = json.loads(metadata.pop("options")), [key for key, _ in hosts.build("gpt2").named_parameters()]
    assert options == {
        "weights": weights,
        "host": {"family": "gpt2", "depth": 2, "dim": 24, "heads": 4, "head_dim": 6}
        | {"causal": True, "class_token": False},
        "blocks": {"1": {"rank": 2, "relative": "qkv", "sharing": "log", "radius": [2], "grid": [32]}},
    }
    assert metadata == {"format": "translution-adapter", "version": "2"}
    assert {key: tuple(value.shape) for key, value in load_file(path).items()} == {
        "samples": (2, 64),
        "fingerprints": (len(weights), 8),
        "blocks.1.down": (24, 24),
        "blocks.1.up": (24, 8),
        **{f"blocks.1.{letter}_table": (8, 8, 8) for letter in "qkv"},
    }


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {}, "another host, with family gpt2, not llama"),
        ("gpt2", {"num_hidden_layers": 3}, "depth 2, not 3"),
        ("gpt2", {"num_attention_heads": 2}, "heads 4, not 2"),
        ("gpt2", {"seed": 1}, "same shape, but other weights"),
    ],
)
def test_a_wrong_host_is_refused_and_left_alone(hosts, path, name, options, message):
    save_adapter(hosts.trained("gpt2"), path)
    other = hosts.build(name, **options)
    with pytest.raises(ValueError, match=message):
        load_adapter(other, path)
    assert not hosts.added(other)


def test_the_host_may_be_rounded_headless_or_knowingly_different(hosts, path):
    model = hosts.trained("gpt2")
    save_adapter(torch.nn.DataParallel(model), path)
    expected = list(hosts.added(model).values())
    for loaded in (
        load_adapter(hosts.build("gpt2").bfloat16(), path),
        load_adapter(hosts.build("gpt2").transformer, path),
        load_adapter(hosts.build("gpt2", seed=1), path, check_host=False),
    ):
        assert_close([x.float() for x in hosts.added(loaded).values()], expected, rtol=2**-8, atol=0)


def test_adapters_can_be_swapped(hosts, path):
    model, ids = hosts.trained("gpt2"), hosts.inputs("gpt2")
    save_adapter(model, path)
    swapped = load_adapter(convert(hosts.build("gpt2"), "alpha:rank=2,radius=2"), path)
    assert torch.equal(swapped(ids).logits, model(ids).logits)
    with pytest.raises(ValueError, match="other layers or options"):
        load_adapter(convert(hosts.build("gpt2"), layers=[0]), path)


@pytest.mark.parametrize("thawed", [False, True])
@pytest.mark.parametrize("name", ["bert-classifier", "distilbert", "roberta", "dinov2"])
def test_a_newly_drawn_head_goes_with_the_adapter(hosts, tmp_path, path, name, thawed):
    built, x = hosts.build(name), hosts.inputs(name)
    built.base_model.save_pretrained(tmp_path)
    model, fresh = (type(built).from_pretrained(tmp_path) for _ in range(2))
    assert not torch.allclose(fresh(x).logits, model(x).logits)
    convert(model, freeze=True).classifier.requires_grad_(thawed)
    save_adapter(model, path)
    assert_close(load_adapter(fresh, path)(x).logits, model(x).logits)


def test_other_trained_parts_are_saved_on_request_and_missed_aloud(hosts, path):
    model, ids = convert(hosts.build("bert-classifier"), freeze=True), hosts.inputs("bert")
    torch.nn.init.normal_(model.bert.embeddings.LayerNorm.requires_grad_().weight)
    with pytest.warns(UserWarning, match="LayerNorm.weight is trainable"):
        save_adapter(model, path)
    with pytest.warns(UserWarning, match="other weights in .*LayerNorm.weight"):
        load_adapter(hosts.build("bert-classifier"), path)
    with pytest.raises(ValueError, match="include names 'head'"):
        save_adapter(model, path, include=["head"])
    save_adapter(model, path, include=["classifier", "bert.embeddings.LayerNorm"])
    assert torch.equal(load_adapter(hosts.build("bert-classifier"), path)(ids).logits, model(ids).logits)
    other = hosts.build("bert-classifier", num_labels=3)
    with pytest.raises(ValueError, match=r"host.classifier.bias the file has shape \(2,\) and the model shape \(3,\)"):
        load_adapter(other, path, check_host=False)
    assert not hosts.added(other)


@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_a_fully_tuned_model_comes_back_from_both_files(hosts, tmp_path, path, name):
    model, x = hosts.trained(name), hosts.inputs(name)
    model.save_pretrained(tmp_path)
    save_adapter(model, path)
    assert_close(load_adapter(type(model).from_pretrained(tmp_path), path)(x).logits, model(x).logits)


def test_bad_files_are_named(hosts, tmp_path, path):
    save_adapter(hosts.trained("gpt2"), path)
    model, tensors, metadata, bad = hosts.build("gpt2"), load_file(path), header(path), tmp_path / "bad.safetensors"
    for changes, message in (
        ({"format": "pt"}, "is not a translution adapter"),
        ({"version": "3"}, "has format version 3"),
        ({"options": "[]"}, "is a damaged adapter"),
        ({"options": metadata["options"].replace('"1"', '"7"')}, "is a damaged adapter"),
        ({"options": metadata["options"].replace('"rank": 2', '"rank": 20000')}, "does not fit"),
    ):
        save_file(tensors, bad, metadata | changes)
        with pytest.raises(ValueError, match=f"bad.safetensors {message}"):
            load_adapter(model, bad)
    bad.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        load_adapter(model, bad)
    with pytest.raises(FileNotFoundError, match="it is a folder"):
        load_adapter(model, tmp_path)
    with pytest.raises(ValueError, match="call convert first"):
        save_adapter(model, path)


def test_a_failed_save_keeps_the_last_file(hosts, tmp_path, path, monkeypatch):
    save_adapter(hosts.trained("gpt2"), path)
    before = path.read_bytes()

    def full(_):
        raise OSError("no space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        save_adapter(hosts.trained("gpt2", seed=1), path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]
