"""The task that a table's labels call for, and the tables that no task fits."""

import json

import numpy as np
import pytest

from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data

TEXTS = [f"this is review number {n} of many" for n in range(60)]


@pytest.fixture
def opened(tmp_path):
    """Opens a table of the texts beside these labels, which repeat. Its validation split is the same rows."""

    def call(labels, header="text,label", **options):
        rows = [f"{text},{labels[n % len(labels)]}" for n, text in enumerate(TEXTS)]
        for split in ("train", "val"):
            (tmp_path / f"{split}.csv").write_text("\n".join([header, *rows]))
        return open_data(tmp_path, DataOptions(**options))

    return call


def classes_of(data, row):
    task, target = data.kind.task, data.splits["train"].targets[row]
    return [task.outputs[index] for index in (np.flatnonzero(target) if target.ndim else [target])]


def values_of(data):
    task = data.kind.task
    return data.splits["train"].targets * np.array(task.target_std) + np.array(task.target_mean)


@pytest.mark.parametrize("written", ["{}", '"{}"'])
@pytest.mark.parametrize("mark", ".,")
def test_scores_are_regressed(opened, written, mark):
    scores = [n / 10 for n in range(51)]
    cells = [(written if mark == "." else '"{}"').format(str(score).replace(".", mark)) for score in scores]
    data = opened(cells, "text,score")
    assert data.kind.task.name == "regression"
    np.testing.assert_allclose(values_of(data)[:51, 0], scores, atol=1e-5)


@pytest.mark.parametrize(("last", "kept"), [("Summe,1800", 0), ("Average,30", 0), ("average,2.5", 1), ("so so,30", 1)])
def test_a_row_of_totals_is_no_target(tmp_path, last, kept):
    (tmp_path / "a.csv").write_text("text,score\n" + "".join(f"{text},{n}.5\n" for n, text in enumerate(TEXTS)) + last)
    data = open_data(tmp_path / "a.csv")
    assert sum(map(len, data.splits.values())) == len(TEXTS) + kept
    assert any("Passed over" in note for note in data.notes) != kept


def test_the_task_flag_overrides_what_the_labels_suggest(opened):
    assert opened(range(1, 6), "text,rating").kind.task.name == "classification"
    np.testing.assert_allclose(values_of(opened(range(1, 6), task="regression"))[:5, 0], range(1, 6), atol=1e-5)
    assert opened([0.5, 1.5, 2.5], task="classification").kind.task.outputs == ("0.5", "1.5", "2.5")


@pytest.mark.parametrize(
    "labels",
    [
        ["toxic|spam", "toxic", "spam", "Spam | rude"],
        ["toxic;spam", "toxic", "spam", "spam;rude"],
        ["\"['toxic', 'spam']\"", "['toxic']", "['spam']", "\"['spam', 'rude']\""],
    ],
)
def test_joined_labels_are_several(opened, labels):
    data = opened(labels)
    assert data.kind.task.name == "multilabel"
    assert [classes_of(data, row) for row in range(4)] == [["spam", "toxic"], ["toxic"], ["spam"], ["rude", "spam"]]


def test_a_column_of_flags_for_each_class(opened):
    data = opened(["1,1", "0,1", "0,0"], "text,toxic,spam", label_column="toxic,spam")
    assert [classes_of(data, row) for row in range(3)] == [["toxic", "spam"], ["spam"], []]


def test_labels_that_could_be_one_or_several_ask(opened, refused):
    labels = ['"toxic,spam"', "toxic", "spam"]
    refused(lambda: opened(labels), "'toxic,spam'", "--task multilabel")
    assert opened(labels, task="multilabel").kind.task.outputs == ("spam", "toxic")
    assert len(opened(labels, task="classification").kind.task.outputs) == 3


def test_thousands_are_not_merged_with_units(opened, refused):
    labels = ["1", "10", '"1,000"', '"10,000"']
    refused(lambda: opened(labels, task="regression"), "'1,000'", "decimals or thousands")
    assert {*opened(labels).kind.task.outputs} == {"1", "10", "1,000", "10,000"}


def test_a_header_may_name_a_column_after_a_label(opened):
    data = opened(["spam", "ham"], "message,spam")
    assert len(data.splits["train"]) == len(TEXTS) and classes_of(data, 0) == ["spam"]


@pytest.mark.parametrize("mark", ["-1", "?", ""])
def test_a_test_split_of_withheld_labels_is_unlabelled(opened, tmp_path, mark):
    (tmp_path / "test.csv").write_text("text,label\n" + "".join(f"{text},{mark}\n" for text in TEXTS))
    data = opened([0, 1])
    assert list(data.splits) == ["train", "val"] and any("test.csv, which has no labels" in note for note in data.notes)
    assert list(reopen_data(tmp_path, data).splits) == ["train", "val"]


def test_minus_one_is_a_class_where_training_has_it(opened, tmp_path):
    (tmp_path / "test.csv").write_text("text,label\n" + "".join(f"{text},-1\n" for text in TEXTS))
    assert "test" in opened([-1, 1]).splits


@pytest.mark.parametrize(
    ("header", "row", "words"),
    [
        ("time,temp,pressure,load,label", "2024-01-01 00:{n:02}:00,2{n}.5,1{n}.1,0.{n},{odd}", ["--layout NTC"]),
        ("source,target", "where is house {n},wo ist das Haus {n}", ["--source and --target"]),
        ("file,label", "clip{n}.wav,{odd}", ["names of files that are no images"]),
        ("image,label", "{n}.png,{n}_mask.png", ["to segment, give a folder"]),
    ],
)
def test_a_table_of_another_task_is_refused(tmp_path, refused, header, row, words):
    (tmp_path / "a.csv").write_text("\n".join([header, *(row.format(n=n, odd=n % 2) for n in range(60))]))
    refused(lambda: open_data(tmp_path / "a.csv"), "a.csv", *words)


def test_labelled_json_lines_are_texts_unless_the_task_is_language(tmp_path):
    lines = [json.dumps({"text": text, "label": n % 2}) for n, text in enumerate(TEXTS)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert open_data(tmp_path / "a.jsonl").kind.task.outputs == ("0", "1")
    assert open_data(tmp_path / "a.jsonl", DataOptions(task="language")).kind.name == "text"


def prices(tmp_path, cells, separator=";", **options):
    rows = [f'{text}{separator}"{cells[n % len(cells)]}"' for n, text in enumerate(TEXTS)]
    (tmp_path / "a.csv").write_text("\n".join([f"text{separator}price", *rows]), encoding="utf-8")
    data = open_data(tmp_path / "a.csv", DataOptions(task="regression", **options))
    return data, data.splits["val"].source.labels.numbers()[: len(cells), 0].tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["1 250,50", "-870"],
        ["1\N{NO-BREAK SPACE}250,5", "\N{MINUS SIGN}870"],
        ["1.250,50 €", "870- €"],
        ["$1,250.50", "($870)"],
        ["1'250.50", "-870.00"],
        ["1250.5 kg", "-870 kg"],
        ["１２５０.５", "-8.7E2"],
    ],
    ids=lambda cells: cells[0],
)
def test_numbers_as_people_write_them(tmp_path, cells):
    assert prices(tmp_path, cells)[1] == [1250.5, -870]


@pytest.mark.parametrize(
    ("cells", "separator"), [(["1.250", "870"], ";"), (["1.250", "870"], ","), (["1.250", "2.500"], ";")]
)
def test_a_point_that_could_mark_thousands_asks_once(tmp_path, refused, cells, separator):
    refused(lambda: prices(tmp_path, cells, separator), "'1.250'", "--decimal")
    assert prices(tmp_path, cells, separator, decimal="point")[1][0] == 1.25
    run, values = prices(tmp_path, cells, separator, decimal="comma")
    assert values[0] == reopen_data(tmp_path / "a.csv", run).splits["val"].source.labels.numbers()[0] == 1250


def test_other_numbers_settle_what_a_point_means(tmp_path, refused):
    assert prices(tmp_path, ["1.250", "870", "1.000.000"])[1] == [1250, 870, 1e6]
    assert prices(tmp_path, ["1.250", "870", "0.125"])[1] == [1.25, 870, 0.125]
    assert prices(tmp_path, ["1.250", "2.500"], ",")[1] == [1.25, 2.5]
    refused(lambda: prices(tmp_path, ["1.25", "3,5"]), "one decimal mark")
    refused(lambda: prices(tmp_path, ["2.5 kg", "300 g"]), "one unit")
    refused(lambda: prices(tmp_path, ["900", "1.1k"]), "one unit")


def test_a_text_that_is_a_columns_usual_name_is_no_header(tmp_path):
    texts = [*TEXTS[:4], "price", *TEXTS[5:]]
    (tmp_path / "a.csv").write_text("text,euros\n,EUR\n" + "".join(f"{text},{n}.5\n" for n, text in enumerate(texts)))
    assert open_data(tmp_path / "a.csv").splits["val"].source.texts == texts


@pytest.mark.parametrize("mark", ["n/a", "inf"])
def test_a_mark_for_no_number_becomes_no_class(opened, refused, mark):
    refused(lambda: opened([0, 1, 0, mark]), repr(mark), "among numbers")
