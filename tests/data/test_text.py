import gzip
import os
import pickle
import subprocess
import sys
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from translution.data import decoding
from translution.data.batches import TrainBatches
from translution.data.files import Reading
from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data
from translution.data.text import corpus
from translution.data.text.tokenizers import Bytes, open_tokenizer

TEXT = "Größe und Maß.\n日本語の文 🙂\n\nthe quick brown fox, the lazy dog\n" * 4


def ids(split):
    inputs, targets = split.examples(range(len(split)))
    return [inputs.flatten()[0].item(), *targets[targets >= 0].tolist()]


def whole(path, **options):
    """The ids of all the text at a path, with no cut."""
    (other := path.parent / "other.txt").write_text("the dog the fox " * 4)
    return ids(reopen_data(path, open_data(other, DataOptions(**options))).split())


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """A byte-level BPE, saved with the truncation and padding that many tokenizer files have."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT[25:]], 280, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    path = tmp_path_factory.mktemp("bpe") / "tokenizer.json"
    tokenizer.save(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return str(path), tokenizer


@pytest.mark.parametrize("context", [1, 7, len(TEXT.encode()) - 1, 1000])
def test_evaluation_scores_every_token_once(tmp_path, context):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    assert bytes(whole(tmp_path / "a.txt", context=context)) == TEXT.encode()


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_bom_line_endings_and_decomposed_accents_change_nothing(tmp_path, monkeypatch, newline):
    monkeypatch.setattr(decoding, "_PIECE", 5)
    (tmp_path / "a.txt").write_text(unicodedata.normalize("NFD", TEXT), "utf-8-sig", newline=newline)
    assert bytes(whole(tmp_path / "a.txt")) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_notepads_encodings_and_gzip_change_nothing(tmp_path, encoding):
    text = "plain start\n" * 9000 + "It’s a café\n"
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode(encoding)))
    assert bytes(whole(tmp_path / "a.txt.gz")) == text.encode()


@pytest.mark.parametrize("name", ["train.fr.gz", "enwik8.gz", "PLAYS.GZ"])
def test_a_gzipped_text_is_read_under_any_name(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(TEXT.encode()))
    assert bytes(whole(tmp_path / name)) == TEXT.encode()
    assert open_data(tmp_path / name).kind.holds == "text"


@pytest.mark.parametrize("name", ["train.bin.gz", "x.npy.gz", "ALL.TAR.GZ"])
def test_a_gzipped_binary_is_not_taken_for_text(tmp_path, name, refused):
    (tmp_path / name).write_bytes(gzip.compress(TEXT.encode()))
    refused(lambda: open_data(tmp_path / name), name, "unpack")


@pytest.mark.parametrize("text", ["déjà vu", "Ação e coração", "Þetta er góður dagur", "25°C ± 2", "l’école…"])
def test_windows_1252_is_read_however_short_the_text(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, "cp1252")
    assert bytes(whole(tmp_path / "a.txt")) == text.encode()


@pytest.mark.parametrize(("text", "encoding"), [("Москва", "cp1251"), ("很好", "gb18030"), ("テスト", "cp932")])
def test_one_word_of_another_script_is_not_taken_for_windows_1252(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text("plain start\n" * 200 + text, encoding)
    with pytest.raises(ValueError, match="--encoding"):
        whole(tmp_path / "a.txt")


def test_the_c_locale_changes_nothing(tmp_path):
    (tmp_path / "clean.txt").write_text(TEXT, "utf-8")
    (tmp_path / "windows.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    code = "import sys, translution.data.pipeline as m; print(m.open_data(sys.argv[1]).fingerprint)"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "windows.txt"], env=os.environ | locale)
    assert printed.decode().strip() == str(open_data(tmp_path / "clean.txt").fingerprint)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n", "empty"),
        (b"a", "too short"),
        (b"abc", "too short"),
        ("café\n".encode() * 20_000 + b"caf\xe9", "line 20001 holds the byte 0xe9"),
        ("some text".encode("utf-16-le"), "save it as UTF-8"),
        (b"\xef\xbb\xbfcaf\xe9 au lait", "--encoding"),
        ("some text 語".encode()[:-1], "--encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_text_is_named(tmp_path, refused, content, cause):
    (tmp_path / "bad.txt").write_bytes(content)
    refused(lambda: open_data(tmp_path / "bad.txt"), "bad.txt", cause)


def test_a_folder_is_one_corpus(tmp_path):
    root = tmp_path / "my books"
    (root / "часть 2").mkdir(parents=True)
    files = {"A.TXT": "one", "the night train.txt": "two\n", "часть 2/b.md": "three", ".hidden.txt": "no", "x.pdf": ""}
    for name, text in files.items():
        (root / name).write_text(text)
    assert bytes(whole(root)) == b"one\ntwo\nthree"
    assert "x.pdf" in open_data(root).notes[0]


def test_skipped_text_files_are_counted(tmp_path, refused):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    (tmp_path / "b.txt").touch()
    refused(lambda: open_data(tmp_path), "b.txt", "empty")
    assert "Skipped 1" in open_data(tmp_path, DataOptions(skip_bad=True)).notes[0]


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("Train/a.txt", "dev/a.txt", "TEST/deep/a.txt"),
    ],
)
def test_splits_are_told_by_name(tmp_path, names):
    for name in (*names, "README.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    data = open_data(tmp_path)
    assert tuple(bytes(ids(data.split(name))).decode() for name in ("train", "validation", "test")) == names


def test_the_cut_is_one_seeded_passage_that_training_never_sees(tmp_path):
    np.arange(1, 201, dtype="<u2").tofile(tmp_path / "corpus.bin")
    options = DataOptions(tokenizer="ids:201", context=4)
    data = open_data(tmp_path / "corpus.bin", options)
    held = ids(data.split("val"))
    assert held == list(range(100, 120))
    inputs, targets = TrainBatches(data.split("train"), batch_size=1500, seed=0).get(0)
    assert {*inputs.flatten().tolist(), *targets.flatten().tolist()} == set(range(1, 201)) - set(held)
    assert (inputs[:, 1:] == targets[:, :-1]).all()
    assert ids(reopen_data(tmp_path / "corpus.bin", replace(data, kind=replace(data.kind, context=9))).split()) == held
    assert ids(open_data(tmp_path / "corpus.bin", replace(options, split_seed=1)).split()) != held


def test_an_edited_file_is_not_served_from_the_cache(tmp_path):
    (file := tmp_path / "a.txt").write_text("first text")
    before, stat = open_data(file).fingerprint, file.stat()
    file.write_text("other text")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert open_data(file).fingerprint != before
    assert bytes(whole(file)) == b"other text"


def test_tokenising_in_pieces_equals_tokenising_whole(tmp_path, monkeypatch, bpe):
    monkeypatch.setattr(decoding, "_PIECE", 23)
    (root := tmp_path / "corpus").mkdir()
    (root / "a.txt").write_text(TEXT * 3, "utf-8")
    (root / "b.txt").write_text("the fox")
    assert whole(root, tokenizer=bpe[0]) == bpe[1].encode(TEXT * 3 + "<|endoftext|>the fox").ids


@settings(max_examples=20)
@given(words=st.lists(st.sampled_from([" the", " fox", "\n", "  ", "1" * 40, "é", " 犬"]), min_size=1, max_size=30))
def test_a_tokenizer_that_prepends_a_space_adds_no_token_at_a_cut(tmp_path, words):
    text = ("".join(words) + " over") * (120_000 // len("".join(words) + " over"))
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    inner.train_from_iterator([*words, " over"], tokenizers.trainers.BpeTrainer(vocab_size=30, show_progress=False))
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    (found,) = corpus.read_texts(tmp_path / "a.txt", Reading(DataOptions(tokenizer=str(tmp_path)))).values()
    assert found.read(0, found.ends[-1]).tolist() == inner.encode(text).ids


def test_a_tokenizer_by_name(monkeypatch, bpe, refused):
    class Hub:
        from_str = tokenizers.Tokenizer.from_str

        def from_pretrained(name):
            if name != "someone/model":
                raise RuntimeError("404 Client Error\nand a page of advice")
            return bpe[1]

    monkeypatch.setattr(tokenizers, "Tokenizer", Hub)
    assert open_tokenizer("someone/model").encode(TEXT) == bpe[1].encode(TEXT).ids
    refused(lambda: open_tokenizer("someone/typo"), "someone/typo", "404")


def test_bad_tokenizer_files_are_named(tmp_path, refused):
    refused(lambda: open_tokenizer(str(tmp_path / "missing.json")), "missing.json")
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    refused(lambda: open_tokenizer(str(tmp_path)), "tokenizer.json", "not a Hugging Face")
    refused(lambda: open_tokenizer("ids:many"), "ids:many")


@settings(max_examples=40)
@given(text=st.text(max_size=20))
def test_streaming_yields_whole_characters(bpe, text):
    for tokenizer in (Bytes(), open_tokenizer(bpe[0])):
        assert "".join(tokenizer.stream(tokenizer.encode(text), after=tokenizer.encode("語"))) == text


def test_streaming_under_byte_fallback_gives_what_the_tokenizer_decodes(tmp_path):
    vocabulary = {"a": 0, **{f"<0x{byte:02X}>": byte + 1 for byte in range(256)}}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = open_tokenizer(str(tmp_path))
    for prompt in ("", "a", "春夏秋冬"):
        assert [*tokenizer.stream(tokenizer.encode("春夏a秋冬"), after=tokenizer.encode(prompt))] == [*"春夏a秋冬"]
    stray = "".join(tokenizer.stream([*tokenizer.encode("春"), 0x81, *tokenizer.encode("a夏"), 0xE7]))
    assert stray == "春\ufffda夏\ufffd"


def test_streaming_keeps_the_space_after_the_prompt():
    assert list(open_tokenizer("ids:9").stream([3, 4], after=[1])) == [" 3", " 4"]


def test_id_70000_is_kept(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"the": 1, "dog": 2, "fox": 70_000}, "the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(name := str(tmp_path / "words.json"))
    (tmp_path / "a.txt").write_text("the fox dog")
    np.array([1, 70_000, 2], "<u4").tofile(tmp_path / "a.bin")
    assert whole(tmp_path / "a.txt", tokenizer=name) == whole(tmp_path / "a.bin", tokenizer=name) == [1, 70_000, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (bytes(101), "101 bytes"),
        (np.array([1, 2, 300, 4], "<u2").tobytes(), "id 300 at position 2"),
        (np.arange(100, dtype="<u4").tobytes(), "wider"),
    ],
    ids=["empty", "odd", "past", "wide"],
)
def test_bad_token_files_are_named(tmp_path, refused, content, cause):
    np.arange(50, dtype="<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "val.bin").write_bytes(content)
    refused(lambda: open_data(tmp_path, DataOptions(tokenizer="ids:300")), "val.bin", cause)


def test_nanogpt_characters(tmp_path, refused):
    np.array([0, 1, 2] * 9, "<u2").tofile(tmp_path / "train.bin")
    np.array([2, 1, 0, 3], "<u2").tofile(tmp_path / "val.bin")
    (tmp_path / "input.txt").write_text("the source of the two")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 4, "stoi": {"\n": 0, " ": 1, "a": 2, "é": 3}}))
    for path in (tmp_path, tmp_path / "train.bin"):
        data = open_data(path)
        tokenizer = data.kind.tokenizer
        assert tokenizer.decode(ids(data.split("val"))) == "a \né"
    assert tokenizer.encode("a  \n\né") == [2, 1, 1, 0, 0, 3]
    refused(lambda: tokenizer.encode("z"), "cannot encode")


def test_a_pickle_cannot_run_code(tmp_path, refused):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.arange(9, dtype="<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"stoi": MakesFolder()}))
    refused(lambda: open_data(tmp_path), "meta.pkl", "never loaded")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_on_the_edge_of_the_sample_changes_nothing(tmp_path, encoding, shift):
    text = "a" * shift + "😀春" * 12_000
    (tmp_path / "a.txt").write_text(text, encoding)
    assert bytes(whole(tmp_path / "a.txt")) == text.encode()


@pytest.mark.parametrize("content", [b"plain", b"\xef\xbb\xbfplain", b"caf\xe9 au lait"])
def test_reading_logs_nothing(tmp_path, content, caplog):
    (tmp_path / "a.txt").write_bytes(content)
    assert len(whole(tmp_path / "a.txt")) and not caplog.records
