"""The folder that `translution export --format transformers` writes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import translution
from hf.conftest import SMALL
from translution.inference.generation import generate
from translution.runs.data import load_kind

STORED = Path(__file__).parents[1] / "training" / "stored_v2"
TINY = SMALL | {"model": "gpt-a", "depth": 1, "steps": 1}


def test_the_tokenizer_is_exact_on_any_text(exported):
    theirs, ours = AutoTokenizer.from_pretrained(exported.folder), load_kind(exported.run).tokenizer
    assert len(theirs) == exported.own.config.vocab

    @given(st.text())
    @example("Ā\0 <0x00> <|endoftext|> e\u0301 , n't\r\n\ufeff春🙂  ")
    def check(text):
        assert (ids := theirs(text).input_ids) == ours.encode(text)
        assert theirs.decode(ids) == text

    check()


def test_a_tokenizer_like_robertas_adds_nothing_and_stops_at_its_end(tmp_path):
    vocab = {
        word: index for index, word in enumerate(["<s>", "<pad>", "</s>", "<|endoftext|>", "the", "rain", "stays"])
    }
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<pad>"))
    inner.add_special_tokens(["<s>", "<pad>", "</s>"])
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("the rain stays </s> " * 500)
    translution.train(tmp_path / "a.txt", tmp_path / "run", tokenizer=str(tmp_path), **TINY | {"steps": 40})
    translution.export(tmp_path / "run", tmp_path / "out", format="transformers")
    inputs = AutoTokenizer.from_pretrained(tmp_path / "out")("the rain", return_tensors="pt")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(**inputs, max_new_tokens=9)
    assert found.tolist() == [[vocab[word] for word in ("the", "rain", "stays", "</s>")]]
    assert "".join(generate(tmp_path / "run", "the rain")).split() == ["stays"]
    record = json.loads((path := tmp_path / "run" / "data.json").read_text())
    del record["end"]  # as in a run of an earlier release, which joined its files with the ordinary word
    path.write_text(json.dumps(record))
    assert load_kind(tmp_path / "run").tokenizer.end == vocab["<|endoftext|>"]


def test_the_folder_holds_nothing_of_the_users_machine(exported, tmp_path, cli):
    run = shutil.copytree(exported.run, tmp_path / "<script>[secret](x)")
    assert "import translution.hf" in cli("export", run, "--format", "transformers").out
    files = [path for path in (run / "transformers").rglob("*") if path.is_file()]
    for private in ("secret", "text.txt", str(tmp_path.parent)):
        assert [path.name for path in files if private.encode() in path.read_bytes()] == []
    assert "cut.safetensors" not in [path.name for path in files]
    card = (run / "transformers" / "README.md").read_text(encoding="utf-8")
    assert f"| parameters | {exported.own.count_parameters():,} |" in card and "validation bits per byte" in card
    exec(card.split("```python")[1].split("```")[0].replace('"..."', repr(str(run / "transformers"))), {})


def test_only_an_earlier_export_is_replaced(exported, tmp_path):
    out = shutil.copytree(exported.folder, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    np.arange(900, dtype=np.uint16).clip(0, 49).tofile(tmp_path / "train.bin")
    translution.train(tmp_path / "train.bin", tmp_path / "ids", tokenizer="ids:50", **TINY)
    assert "no tokenizer" in translution.export(tmp_path / "ids", out, format="transformers")["input"]
    assert translution.load(out).config.vocab == 50
    assert (out / "notes.txt").exists() and not [*out.rglob("tokenizer*")]
    (out / "training_args.bin").touch()
    for taken in (out, tmp_path / "ids", out / "notes.txt"):
        before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
        with pytest.raises(FileExistsError, match="choose another --out"):
            translution.export(exported.run, taken, format="transformers")
        assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_an_earlier_releases_language_model_exports_and_no_other_model(tmp_path):
    translution.export(STORED / "prose", tmp_path / "out", format="transformers")
    ids = torch.arange(8)[None]
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits
    assert torch.equal(found, translution.load(STORED / "prose")(ids))
    with pytest.raises(ValueError, match="is for a language model"):
        translution.export(STORED / "prices", tmp_path / "prices", format="transformers")
    assert not (tmp_path / "prices").exists()


def test_damaged_weights_are_refused(exported, tmp_path):
    path = shutil.copytree(exported.folder, tmp_path / "out") / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b"model.head.weight", b"model.tail.weight"))
    with pytest.raises(ValueError, match=r"incomplete: it lacks model\.head\.weight"):
        AutoModelForCausalLM.from_pretrained(path.parent)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        translution.load(path.parent)


@pytest.mark.slow
def test_without_transformers_the_error_names_the_extra(tmp_path):
    program = """
import sys, pytest, translution
translution.load, translution.export, translution.convert
assert not {"transformers", "timm"} & set(sys.modules)
sys.modules["transformers"] = None
with pytest.raises(ImportError, match="install the transformers extra"):
    import translution.hf
with pytest.raises(ImportError, match="install the transformers extra"):
    translution.export("run", "out", format="transformers")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
