"""A tokenizer that is learned, bits per byte, and documents."""

import math
import random

import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from training import tiny
from translution import evaluate, train
from translution.data.batches import TrainBatches
from translution.data.options import DataOptions
from translution.data.pipeline import open_data
from translution.data.text import bpe
from translution.data.text.tokenizers import END
from translution.runs.data import load_kind

WORDS = ["the", "Fox", "größer", "собака", "日本語の文。", "किताब", "🙂", "it's", "1234", "end.\n", " ", "\n\n"]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def written(folder, **texts):
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")
    return folder


def scored_text(split):
    inputs, targets = split.examples(range(len(split)))
    return split.kind.tokenizer.decode([inputs.flatten()[0].item(), *targets[targets >= 0].tolist()])


def test_nothing_is_learned_from_what_is_held_out(tmp_path):
    words = [f"{first}{second}" * 3 for first in "abcdefghij" for second in "klmnopqrst"]
    file = tiny.write_text(tmp_path / "a.txt", "".join(f" {word}" * 20 for word in words))
    data = open_data(file, DataOptions(tokenizer="bpe:2000"))
    trained, held = (scored_text(data.split(name)) for name in ("train", "val"))
    assert held == scored_text(open_data(file).split("val"))  # so tokenizers are compared on one text
    unseen = [word for word in words if word[:2] not in trained]
    assert len(unseen) > 5 and all(len(data.kind.tokenizer.encode(f" {word}")) > 4 for word in unseen)
    assert all(len(data.kind.tokenizer.encode(f" {word}")) == 1 for word in words if trained.count(word) == 20)


def test_a_table_teaches_the_tokenizer_only_its_training_rows(tmp_path):
    for name, word in (("train", "splendid"), ("val", "quixotic")):
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(f"{word} {n},{n % 2}\n" for n in range(20)))
    tokenizer = open_data(tmp_path, DataOptions(tokenizer="bpe:400")).kind.tokenizer
    assert len(tokenizer.encode("splendid")) == 1 and len(tokenizer.encode("quixotic")) > 6


def test_the_same_text_teaches_the_same_tokenizer(tmp_path, monkeypatch):
    names = set()
    for cache in "abc":
        monkeypatch.setenv("TRANSLUTION_CACHE", str(tmp_path / cache))
        names.add(bpe.learn([prose(500)], 290).name)
    assert len(names) == 1 and bpe.learn([prose(500)], 290).vocab == 290


@settings(max_examples=60)
@given(
    parts=st.lists(
        st.sampled_from([*WORDS, "  ", "\n", "\t", "\xa0", "\x1c", "<", ",", "。", END, "a" * 40]), max_size=20
    )
)
def test_remembered_words_give_the_tokenizers_own_ids(parts):
    tokenizer, text = bpe.learn([prose(500), "a  \n \n\n  a " * 9], 350), "".join(parts)
    words, expected = bpe.Words(tokenizer), tokenizer.encode(text)
    assert tokenizer.decode(expected) == text and words.encode_each([text])[0].tolist() == expected
    pieces = (text[start : start + 7] for start in range(0, len(text), 7))
    assert [token for ids, _ in words.encode_whole(pieces) for token in ids.tolist()] == expected


def test_an_epoch_reads_most_of_the_training_text_once_and_nothing_else(tmp_path):
    file = tiny.write_text(tmp_path / "a.txt", "".join(f" {n}" for n in range(10_000, 14_000)))
    data = open_data(file, DataOptions(tokenizer="bpe:300", context=64))
    batches = TrainBatches(data.split("train"), batch_size=data.split("train").epoch, seed=0)
    targets = batches.get(0)[1]
    texts = [data.kind.tokenizer.decode(row).replace(END, " ") for row in targets.tolist()]
    seen = [word for text in texts for word in text.split()[1:-1]]
    assert not {*seen} & {*scored_text(data.split("val")).split()[1:-1]}
    assert len({*seen}) > 0.97 * len(seen) and len(seen) > 0.85 * 3600
    assert torch.equal(batches.get(0, slice(2, 5))[1], targets[2:5])
    assert not {*map(tuple, batches.get(1)[1].tolist())} & {*map(tuple, targets.tolist())}


def test_a_run_keeps_its_tokenizer_through_resuming_and_init(tmp_path):
    file, options = tiny.write_text(tmp_path / "a.txt", prose(2000)), tiny.TEXT | {"tokenizer": "bpe:300"}
    result = train(file, tmp_path / "whole", **options)
    tiny.interrupt(file, tmp_path / "run", 3, **options)
    assert train(file, tmp_path / "run", resume=True, **options) == result
    assert evaluate(tmp_path / "run", file) == tiny.close_to(result, 1e-6)
    other = tiny.write_text(tmp_path / "b.txt", "other words entirely " * 99)
    train(other, tmp_path / "next", init=tmp_path / "run", steps=1, quiet=True)
    assert load_kind(tmp_path / "next") == load_kind(tmp_path / "run")
    with pytest.raises(ValueError, match="another tokenizer"):
        train(other, tmp_path / "no", init=tmp_path / "run", tokenizer="bpe:301", steps=1)


@pytest.mark.parametrize("name", ["bpe:", "bpe:256", "bpe:4k", "bpe:9999999"])
def test_a_bad_vocabulary_gets_an_example(text, name):
    with pytest.raises(ValueError, match="such as bpe:4096"):
        open_data(text, DataOptions(tokenizer=name))


@pytest.mark.parametrize(
    ("name", "first"), [("bytes", 1), ("bpe:300", 1), ("BertWordPieceTokenizer", 3), ("SentencePieceBPETokenizer", 0)]
)
def test_bits_per_byte_count_the_bytes_of_the_file(tmp_path, name, first):
    """All but those of the `first` token, which nothing predicts."""
    held = "a  " + prose(9000, seed=1) + f"{END} UNKNOWN ☃"
    data = written(tmp_path / "data", train=prose(300), val="the Fox the Fox", test=held)
    if name.endswith("Tokenizer"):  # which drop or change some of the text
        inner = getattr(tokenizers, name)()
        inner.train_from_iterator([prose(300), "a"], 80, show_progress=False)
        inner.save(name := str(tmp_path / "tokenizer.json"))
    train(data, tmp_path / "run", **tiny.TEXT | {"tokenizer": name, "steps": 1, "context": 64})
    found = evaluate(tmp_path / "run", data, split="test")
    size = found["loss"] * found["tokens"] / math.log(2) / found["bits_per_byte"]
    assert size == pytest.approx(len(held.encode()) - first)


def test_token_files_count_the_bytes_that_their_ids_spell(tmp_path):
    tokenizer = bpe.learn([prose(500)], 300)
    (tmp_path / "tokenizer.json").write_bytes(tokenizer.definition)
    tokenizer.encode_pieces([prose(300)]).tofile(tmp_path / "train.bin")
    tokenizer.encode_pieces([f"q собака{END}日本"]).tofile(tmp_path / "val.bin")
    found = train(tmp_path, tmp_path / "run", **tiny.TEXT)
    assert found["loss"] * found["tokens"] / math.log(2) / found["bits_per_byte"] == pytest.approx(19)
    assert "bits_per_byte" not in train(tmp_path, tmp_path / "ids", **tiny.TEXT | {"tokenizer": "ids:300"})


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:257"])
@pytest.mark.parametrize("files", [1, 3])
def test_windows_tell_their_documents_apart(tmp_path, tokenizer, files):
    texts = ["a" * 30 + "\n", "b" * 9 + "\n", "c" * 30 + "\n"]
    for name in ("train", "val"):
        written(tmp_path / name, **dict(zip("xyz", texts if files > 1 else [END.join(texts)], strict=False)))
    split = open_data(tmp_path, DataOptions(tokenizer=tokenizer, context=45)).split("train")
    for inputs, _ in (split.examples([0]), TrainBatches(split, batch_size=8, seed=0).get(0)):
        for ids, documents in inputs.movedim(2, 1):
            own = [split.kind.tokenizer.decode(ids[documents == number].tolist()) for number in documents.unique()]
            assert len(own) > 1 and all(len({*text} & {*"abc"}) <= 1 for text in own)
            assert sum("b" in text for text in own) <= 1
