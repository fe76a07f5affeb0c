"""Labelled texts in CSV, TSV and JSONL files, as people save them."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from translution.data.files import Reading
from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data
from translution.data.tables import delimited
from translution.data.tables.source import read_tables
from translution.data.text.kind import masked_spans
from translution.data.text.tokens import PADDING
from translution.tasks.base import IGNORED

ROWS = [
    ("A fine, warm film", "good"),
    ('They call it "art"; I slept', "bad"),
    ("Très émouvant du début à la fin", "good"),
    ("Two hours, gone", "bad"),
    ("Best of the year", "good"),
    ("=1+1 is its whole plot", "bad"),
]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read(folder, text, name="reviews.csv", skip_bad=False, **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    (table,) = read_tables(folder / name, Reading(DataOptions(skip_bad=skip_bad, **options))).values()
    return list(zip(table.texts, (table.labels.words[i] for i in table.labels.values[:, 0]), strict=True))


HEADED = [("text", "label"), *ROWS]
FORMS = {
    "no header": saved(ROWS),
    "a header": saved(HEADED),
    "capitals in the header": saved([("REVIEW ", " Sentiment"), *ROWS]),
    "a header in another language": saved([("Kritik", "Urteil"), *ROWS]),
    "the label first": saved([row[::-1] for row in ROWS]),
    "semicolons": saved(HEADED, delimiter=";"),
    "pipes": saved(ROWS, delimiter="|"),
    "tabs, with no quoting": "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "all quoted": saved(HEADED, quoting=csv.QUOTE_ALL),
    "a BOM and CRLF": "\ufeff" + saved(HEADED, lineterminator="\r\n"),
    "Excel's hint": "sep=;\n" + saved(HEADED, delimiter=";"),
    "a title": "Film reviews\n\n" + saved(HEADED),
    "a title padded with separators": "Film reviews,\n,\n" + saved(HEADED),
    "a title that holds a comma": "Reviews, as of May\n" + saved(HEADED),
    "a title and no header": "Film reviews\n\n" + saved(ROWS),
    "empty rows": saved([HEADED[0], (), *ROWS[:3], ("", ""), *ROWS[3:], (), ()]),
    "empty columns": saved([("", *row, "", "") for row in HEADED]),
    "pandas' index": saved([("", "text", "label"), *((n, *row) for n, row in enumerate(ROWS))]),
    "an id and no header": saved([(n + 17, *row) for n, row in enumerate(ROWS)]),
    "two files joined": saved(HEADED[:4]) + saved([HEADED[0], *HEADED[4:]]),
    "a Markdown fence": f"```csv\n{saved(HEADED)}```\n",
    "Excel's Unicode text": saved(HEADED, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "Excel's plain CSV": saved(HEADED, lineterminator="\r\n").encode("cp1252"),
    "a last row of totals": saved([*HEADED, ("Total", "")]),
    "a count below and no header": saved([*ROWS, ("Total", "6")]),
    "R's row names": saved([HEADED[0], *((n, *row) for n, row in enumerate(ROWS, 1))], delimiter="\t"),
    "R's defaults": saved(
        [HEADED[0], *((n, *row) for n, row in enumerate(ROWS, 1))],
        delimiter=" ",
        quoting=csv.QUOTE_ALL,
        doublequote=False,
        escapechar="\\",
    ),
}
RECORDS = [{"id": n, "text": text, "label": label} for n, (text, label) in enumerate(ROWS)]
JSON_FORMS = {
    "an object a line": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "a BOM, CRLF and empty lines": "\ufeff" + "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in RECORDS),
    "keys in any order": "\n".join(json.dumps(record, sort_keys=n % 2) for n, record in enumerate(RECORDS)),
    "a comment, and commas left over": "// export\n" + ",\n".join(json.dumps(r)[:-1] + ",}" for r in RECORDS),
    "one array": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_rows(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == ROWS


@pytest.mark.parametrize("form", JSON_FORMS)
def test_each_form_of_json_gives_the_same_rows(tmp_path, form):
    assert read(tmp_path, JSON_FORMS[form], "reviews.jsonl") == ROWS


def test_parquet_and_gzip_are_read_as_a_csv_is(tmp_path, refused):
    assert read(tmp_path, gzip.compress(saved(HEADED).encode()), "reviews.csv.gz") == ROWS
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    assert read(tmp_path, content, "reviews.parquet") == ROWS
    refused(lambda: read(tmp_path, content[:-9], "reviews.parquet"), "reviews.parquet", "not Parquet")
    scores = pa.array([n / 10 for n in range(6)], pa.float32())
    pq.write_table(pa.table({"text": [text for text, _ in ROWS], "score": scores}), tmp_path / "a.parquet")
    assert open_data(tmp_path / "a.parquet").splits["val"].source.labels.numbers()[:, 0].tolist() == [
        0,
        0.1,
        0.2,
        0.3,
        0.4,
        0.5,
    ]


def test_the_flag_names_another_encoding_and_the_run_keeps_it_for_files_that_are_not_unicode(tmp_path):
    rows = [(f"Это фильм номер {n}", "да" if n % 2 else "нет") for n in range(20)]
    assert read(tmp_path, saved(rows).encode("koi8_r"), encoding="koi8_r") == rows
    run = open_data(tmp_path / "reviews.csv", DataOptions(encoding="koi8_r"))
    (tmp_path / "again.csv").write_text(saved(rows), encoding="utf-8")
    assert [reopen_data(tmp_path / name, run).fingerprint for name in ("reviews.csv", "again.csv")] == [
        run.fingerprint
    ] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"text": "cut sho', "not JSON"), ('"words"', "expected an object"), ('{"text": "so so"}', "no label")],
)
def test_a_faulty_line_of_json_is_named(tmp_path, refused, line, cause):
    refused(lambda: read(tmp_path, JSON_FORMS["an object a line"] + line, "a.jsonl"), "a.jsonl, line 7", cause)


@settings(max_examples=60)
@given(
    texts=st.lists(st.text(' ab,;|\t"\né', max_size=12).map(lambda text: f"it is {text} so"), min_size=4, max_size=30),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path, texts, delimiter, quoting):
    rows = [(text, str(number % 2)) for number, text in enumerate(texts)]
    assert read(tmp_path, saved([("text", "label"), *rows], delimiter=delimiter, quoting=quoting)) == rows


@pytest.mark.parametrize(
    ("text", "words", "settled"),
    [
        (saved([(*row, "ab"[n % 2]) for n, row in enumerate(ROWS)]), ["--label-column"], {"label_column": 2}),
        (saved([(text, f"{text} again", label) for text, label in ROWS]), ["--text-column"], {"text_column": 1}),
        (saved([("so so", "fair"), ("a b", "fine"), ("c d", "poor"), *ROWS]), ["line 1", "--header"], {"header": "no"}),
        (saved(ROWS, delimiter="~"), ["--separator"], {"separator": "~"}),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(tmp_path, refused, text, words, settled):
    refused(lambda: read(tmp_path, text), "reviews.csv", *words)
    assert read(tmp_path, text, **settled)[-6:] == ROWS


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["empty"]),
        ("text,label\n", ["no rows"]),
        (saved(HEADED) + "one, two, three,good\n", ["line 8", "double quotes"]),
        (saved(HEADED) + '"never closed,good\n', ["line 8", "not closed"]),
        (saved([*HEADED, ("unrated film", "")]), ["line 8", "no label", "--skip-bad"]),
        (saved([("was it any good", "#DIV/0!"), *ROWS]), ["line 1", "no label"]),
        (saved([("was it any good", "maybe"), *((t, len(label)) for t, label in ROWS)]), ["line 1", "--header"]),
        (saved(HEADED).encode() + b"d\xe9j\xe0 vu,bad\n", ["UTF-8", "--encoding"]),
        (saved([(f"これは良い映画です {n}", n % 2) for n in range(30)]).encode("shift_jis"), ["--encoding"]),
        (saved([("Это очень хороший фильм", "да")] * 9).encode("cp1251"), ["--encoding", "cp1251"]),
    ],
)
def test_a_faulty_file_is_named_with_its_cause(tmp_path, refused, text, words):
    refused(lambda: read(tmp_path, text), "reviews.csv", *words)


def test_rows_without_a_label_are_skipped_when_asked(tmp_path):
    assert read(tmp_path, saved([*HEADED, ("unrated film", "")]), skip_bad=True) == ROWS


@pytest.mark.parametrize("first", ["unrated film", "unrated film,", ",good", "a fine, long film,good"])
@pytest.mark.parametrize("ending", ["\n", "\n\n"])
def test_an_incomplete_first_row_is_no_title(tmp_path, refused, first, ending):
    text = first + ending + saved(ROWS, lineterminator=ending)
    refused(lambda: read(tmp_path, text), "line 1:")
    if first.count(",") < 2:
        assert read(tmp_path, text, skip_bad=True) == ROWS


def test_a_first_row_without_labels_is_an_example_of_no_class(tmp_path):
    (file := tmp_path / "a.csv").write_text(
        "a plain one,\n" + "".join(f"film no {n},a|{'bc'[n % 2]}\n" for n in range(30))
    )
    assert sum(map(len, open_data(file).splits.values())) == 31


def test_many_rows_without_a_label_are_no_title(tmp_path, refused):
    text = saved([(f"unrated film {n}", "") for n in range(25)] + ROWS * 10)
    refused(lambda: read(tmp_path, text, header="no"), "line 1:", "no label")


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_alone(tmp_path):
    rows, before = [*ROWS, ("very " * 50_000 + "long", "bad")], csv.field_size_limit()
    assert read(tmp_path, saved(rows)) == rows
    assert csv.field_size_limit() == before < len(rows[-1][0])


def test_no_memory_for_a_table_is_one_line_with_the_file(tmp_path, monkeypatch, cli):
    def exhausted(path, reading):
        raise MemoryError

    monkeypatch.setattr(delimited, "pieces", exhausted)
    (tmp_path / "a.csv").write_text(saved(HEADED), encoding="utf-8")
    (line,) = cli("train", tmp_path / "a.csv", "--out", tmp_path / "run", status=1).err.splitlines()
    assert "not enough memory" in line and "a.csv" in line


def test_a_label_that_comes_once_is_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text(saved([*HEADED, ("So so", "6")]), encoding="utf-8")
    assert any("Only one row has the label '6'" in note for note in open_data(tmp_path / "a.csv").notes)


def test_a_file_past_the_limit_is_refused(tmp_path, refused, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_TABLE_BYTES", 100)
    refused(lambda: read(tmp_path, saved(ROWS)), "reviews.csv", "limit of 100 bytes")


def test_splits_share_their_classes_whatever_the_spelling(tmp_path, refused):
    (tmp_path / "Train.CSV").write_text(saved([*HEADED, ("Dull and long", "BAD.")]), encoding="utf-8")
    (tmp_path / "dev.tsv").write_text("so very nice\tGood\n")
    (tmp_path / "test.csv").write_text("id,text\n1,no one rated this\n2,nor this one\n")
    data = open_data(tmp_path, DataOptions(context=8))
    assert data.kind.task.classes == ("bad", "good") and list(data.splits) == ["train", "val"]
    assert [part.tolist() for part in data.splits["val"].examples([0])] == [[list(b"so very ")], [1]]
    assert all(any(words in note for note in data.notes) for words in ("letter case", "no labels", "Cut 7 of 7"))
    (tmp_path / "dev.tsv").write_text("so very nice\tgood\nneither nor\tmixed\n")
    refused(lambda: reopen_data(tmp_path, data), "dev.tsv", "'mixed'")


@given(tokens=st.integers(1, 300), padding=st.integers(0, 5), seed=st.integers(0, 2**40))
def test_masked_spans_hide_their_share_of_real_tokens(tokens, padding, seed):
    hidden = masked_spans(np.arange(tokens + padding) < tokens, seed)
    count, starts = max(1, round(0.15 * tokens)), np.diff(hidden.astype(int), prepend=0) == 1
    assert hidden.sum() == count and not hidden[tokens:].any() and starts.sum() == max(1, round(count / 3))


def test_an_encoders_windows_hold_no_hidden_token(tmp_path):
    (tmp_path / "train.txt").write_text("abcdefghij" * 5)
    (tmp_path / "val.txt").write_text("abcdefghij" * 5)
    inputs, targets = (
        open_data(tmp_path, DataOptions(context=40), model={"family": "encoder"}).splits["val"].examples([0, 1])
    )
    assert ((inputs == 256) == (targets != IGNORED)).all() and (inputs[1, 10:] == PADDING).all()
    assert bytes(inputs.where(targets == IGNORED, targets)[0].tolist()) == b"abcdefghij" * 4
