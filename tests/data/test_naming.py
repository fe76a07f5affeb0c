"""Whatever is named for testing or validation is never trained on, and no other file is dropped unsaid."""

from pathlib import Path

import numpy as np
import pytest

from translution.data.naming import Naming
from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data

NINE = [f"{name}.md" for name in ("api", "data", "faq", "index", "intro", "models", "setup", "training", "usage")]


def grouped(names):
    notes = []
    groups = {split: [*map(str, files)] for split, files in Naming().group(Path(), names, notes).items()}
    for name in {*names} - {name for files in groups.values() for name in files}:
        assert any(name in note for note in notes)
    return groups


@pytest.mark.parametrize(
    "expected",
    [
        {"train": ["reviews.csv"], "test": ["test.csv"]},
        {"train": ["data.xyz"], "test": ["test.xyz.gz"]},
        {"train": ["a.csv", "b.csv"], "val": ["reviewsDev.csv"], "test": ["reviews_TESTSET.csv"]},
        {"train": ["en/train.txt", "fr/train.txt"], "test": ["en/test.txt", "fr/test.txt"]},
        {"train": ["train/unit testing.txt"], "val": ["holiday/val/a.txt"]},
        {"train": ["train_val.csv"], "test": ["holdout.csv"]},
        {"train": NINE, "test": ["testing.md"]},
        {"train": ["predators.csv", "sources.csv"], "val": ["eval.csv"], "test": ["held-out.csv"]},
        {"all": NINE},
        {"all": ["bus.txt", "car.txt", "ship.txt", "train.txt"]},
        {"all": ["intro.md", "training.md"]},
        {"all": ["README.md", "contest.txt", "latest.txt"]},
    ],
    ids=str,
)
def test_names_give_the_splits(expected):
    assert grouped([name for names in expected.values() for name in names]) == expected


@pytest.mark.parametrize("other", ["SOURCE.txt", "README.md", "vocabulary.txt"])
def test_what_lies_beside_named_splits_is_left_out_by_name(other):
    names = {"train": ["wiki.train.tokens"], "val": ["wiki.valid.tokens"], "test": ["wiki.test.tokens"]}
    assert grouped([other, *(name for (name,) in names.values())]) == names


def test_a_file_beside_train_alone_is_a_real_doubt(refused):
    refused(lambda: grouped(["train.csv", "other.csv"]), "other", "put train, val or test in each name")
    assert grouped(["train.xyz", "isolated_atoms.xyz"]) == {"train": ["train.xyz"]}


def test_each_reader_keeps_a_test_file_out_of_training(tmp_path):
    def frames(start):
        return "".join(f"2\nenergy={n}.5\nH 0 0 0\nH 0 0 {1 + n / 100}\n" for n in range(start, start + 20))

    writers = {
        "csv": lambda file, start: file.write_text("".join(f"text number {start + n},{n % 2}\n" for n in range(20))),
        "xyz": lambda file, start: file.write_text(frames(start)),
        "txt": lambda file, start: file.write_text(" ".join(map(str, range(start, start + 20)))),
        "npz": lambda file, start: np.savez(file, x=start + np.arange(1280).reshape(20, 8, 8), y=np.arange(20) % 2),
    }
    for ending, write in writers.items():
        (folder := tmp_path / ending).mkdir()
        write(folder / f"mine.{ending}", 10)
        alone = open_data(folder).fingerprint
        write(folder / f"test.{ending}", 50)
        both = open_data(folder).fingerprint
        assert both.pop("test") and both == alone


@pytest.mark.parametrize(
    ("name", "train", "held", "split"),
    [
        ("part", "Train", "dev", "val"),
        ("Usage", "Training", "PublicTest", "test"),
        ("is_valid", "False", "True", "val"),
    ],
)
def test_a_column_of_splits_is_obeyed(tmp_path, name, train, held, split):
    rows = [f"text number {n},{held if n % 6 == 5 else train},{'ab'[n // 6 % 2]}" for n in range(36)]
    (tmp_path / "a.csv").write_text("\n".join([f"text,{name},mood", *rows]))
    data = open_data(tmp_path / "a.csv")
    assert data.splits[split].source.texts == [f"text number {n}" for n in range(5, 36, 6)]
    assert data.kind.task.classes == ("a", "b") and sum(map(len, data.splits.values())) == 36


def test_a_row_without_a_split_beside_rows_with_one_is_a_real_doubt(tmp_path, refused):
    rows = [f"text number {n},{'ab'[n % 2]},{('train', '', 'test')[n % 3]}" for n in range(36)]
    (tmp_path / "a.csv").write_text("\n".join(["text,label,set", *rows]))
    refused(lambda: open_data(tmp_path / "a.csv"), "line 3", "train, val or test")


def test_an_array_or_a_frames_key_of_splits_is_obeyed(tmp_path):
    parts = ["train"] * 16 + ["test"] * 4
    np.savez(tmp_path / "a.npz", x=np.arange(1280).reshape(20, 8, 8), y=np.arange(20) % 2, split=parts)
    frames = [f"2\nenergy={n}.5 split={part}\nH 0 0 0\nH 0 0 {1 + n / 100}\n" for n, part in enumerate(parts)]
    (tmp_path / "a.xyz").write_text("".join(frames))
    for file in (tmp_path / "a.npz", tmp_path / "a.xyz"):
        data = open_data(file)
        assert data.splits["test"].members.tolist() == [16, 17, 18, 19] and sum(map(len, data.splits.values())) == 20
        assert reopen_data(file, data).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("seg_train/{}/", "seg_test/{}/", ["seg_pred/1.png"]),
        ("seg_train/seg_train/{}/", "seg_test/seg_test/{}/", ["seg_pred/seg_pred/1.png"]),
        ("{}/", "test/{}/", []),
        ("data/{}/", "Testing/{}/", []),
        ("{}/train/", "{}/test/", []),
        ("{}/", "{}/test_images/", []),
        ("{}/train_", "{}/test_", []),
    ],
)
def test_test_images_are_found_wherever_the_names_put_them(tmp_path, write_images, train, test, others):
    names = [f"{form.format(c)}{n}.png" for form, count in ((train, 5), (test, 2)) for c in "ab" for n in range(count)]
    data = open_data(write_images(tmp_path, *names, *others))
    assert data.kind.task.classes == ("a", "b")
    assert (len(data.split("train")) + len(data.split("val")), len(data.split("test"))) == (10, 4)
    assert all("test" in data.split("test").source.where(n).removeprefix(str(tmp_path)).lower() for n in range(4))


def test_a_folder_of_images_named_test_is_a_real_doubt_but_a_test_tube_is_none(tmp_path, write_images, refused):
    write_images(tmp_path, *(f"{name}/{n}.png" for name in ("cat", "dog", "test") for n in range(3)))
    refused(lambda: open_data(tmp_path), "test could be a class", "--task classification")
    assert open_data(tmp_path, DataOptions(task="classification")).kind.task.classes == ("cat", "dog", "test")
    (tmp_path / "test").rename(tmp_path / "test tube")
    assert open_data(tmp_path).kind.task.classes == ("cat", "dog", "test tube")
