"""`predict` gives one answer for each input, in order, and those of the validation examples are `evaluate`'s."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics as sk

from data.kinds import KINDS, LABELLED, molecule, pixels, words
from training import tiny
from translution import Predictor, evaluate, predict, train
from translution.data.pipeline import reopen_data
from translution.inference.generation import generate
from translution.runs.data import load_fitted

SMALL = {"dim": 8, "depth": 1, "heads": 2, "batch_size": 4, "lr": 0.02, "steps": 3, "quiet": True, "val_fraction": 0.25}
MESSAGES = ["hi there", "refund, please", "thanks", "where is it", "price", "text", "label"]


def plain(answers):
    """Without where each came from, as one list of names and numbers."""
    return json.loads(
        json.dumps([{key: value for key, value in a.items() if key not in ("file", "line", "index")} for a in answers]),
        parse_float=lambda digits: pytest.approx(float(digits), rel=1e-4, abs=1e-5),
    )


def bare(answers):
    return [{key: value for key, value in a.items() if key not in ("file", "line", "index")} for a in answers]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    found = {}

    def get(name):
        if name not in found:
            root = tmp_path_factory.mktemp("run")
            data = KINDS[name].write(root / "data", range(40))
            train(data, root / "run", **SMALL, **KINDS[name].options)
            found[name] = root / "run", data
        return found[name]

    return get


def score_of(answers, numbers, name):
    if "classes" in answers[0]:
        truth = [[tag in ("a|b", "a", "b|c")[n % 3] for tag in "abc"] for n in numbers]
        return {
            "micro_f1": sk.f1_score(truth, [[tag in a["classes"] for tag in "abc"] for a in answers], average="micro")
        }
    if "class" in answers[0]:
        right = [a["class"] in ("0a", "1b")[n % 2] for a, n in zip(answers, numbers, strict=True)]
        chances = [a["probability"] if hit else 1 - a["probability"] for a, hit in zip(answers, right, strict=True)]
        return {"accuracy": np.mean(right), "loss": -np.log(chances).mean()}
    truth = [molecule(n).info["energy"] if name == "atoms" else n + 0.5 for n in numbers]
    scores = {"mae": sk.mean_absolute_error(truth, [a["value"] for a in answers])}
    if name == "atoms":
        errors = [a["forces"] - molecule(n).arrays["forces"] for a, n in zip(answers, numbers, strict=True)]
        scores["force_mae"] = np.abs(np.concatenate(errors)).mean()
    return scores


@pytest.mark.parametrize("name", LABELLED)
def test_predicting_the_validation_examples_gives_the_score_of_evaluate(name, runs, tmp_path, cli):
    (run, _), kind, folders = runs(name), LABELLED[name], (tmp_path / str(n) for n in count())

    @settings(max_examples=3)
    @given(st.permutations(range(44)))
    def check(numbers):
        data = kind.write(next(folders), numbers)
        val = reopen_data(data, load_fitted(run)).splits["val"]
        places = [int(Path(val.source.where(n)).stem) for n in val.members] if name == "class folders" else val.members
        held = [numbers[place] for place in places]
        expected = json.loads(cli("evaluate", run, data, "--json").out)
        assert expected == evaluate(run, data) and expected["examples"] == len(held)
        every = [*map(json.loads, cli("predict", run, data, "--json").out.splitlines())]
        assert len(every) == len(numbers) and every == predict(run, data)
        for answers in ([every[n] for n in val.members], predict(run, [*map(kind.value, held)])):
            found = score_of(answers, held, name)
            assert found == pytest.approx({key: expected[key] for key in found}, rel=1e-4)

    check()


@pytest.mark.parametrize("name", KINDS)
def test_a_rate_of_zero_changes_no_answer(name, runs, tmp_path):
    (run, data), kind, folders = runs(name), KINDS[name], (tmp_path / str(n) for n in count())

    def answers(run):
        return predict(run, data) if name in LABELLED else [*generate(run, "abc", max_new_tokens=9, seed=0)]

    @settings(max_examples=3)
    @given(st.lists(st.integers(0, 59), min_size=12, max_size=30, unique=True), st.booleans())
    def check(numbers, one_class):
        part = kind.write(next(folders), [6 * n for n in numbers] if one_class else numbers)
        train(part, out := next(folders), init=run, steps=2, lr=0, batch_size=4, quiet=True)
        assert answers(out) == answers(run)

    check()


@pytest.mark.parametrize("flags", [[], ["--header", "yes"]])
@pytest.mark.parametrize("quoted", [False, True])
def test_messages_that_are_usual_names_of_columns_are_all_answered(runs, tmp_path, cli, flags, quoted):
    (tmp_path / "a.csv").write_text("\n".join(["text", *(f'"{text}"' if quoted else text for text in MESSAGES)]))
    lines = cli("predict", runs("texts")[0], tmp_path / "a.csv", "--json", *flags).out.splitlines()
    assert [json.loads(line)["text"] for line in lines] == MESSAGES


@pytest.mark.parametrize(
    "content",
    [
        "so, dull\nfine, warm\n",
        "text\nso, dull\nfine, warm\n",
        "Inbox\n\nText\nso, dull\nfine, warm\n",
        "id;Review\n7;so, dull\n8;fine, warm\n",
        '7,"so, dull"\n8,"fine, warm"\n',
        '"so, dull",?\n"fine, warm",a\n',
        'label,text\n,"so, dull"\nnew,"fine, warm"\n',
    ],
)
def test_a_table_is_answered_whole_or_its_doubt_is_named(runs, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    options = {"separator": "none"} if content.startswith("so, dull") else {}
    if options:
        with pytest.raises(ValueError, match="--separator none"):
            predict(runs("texts")[0], tmp_path / "a.csv")
    assert [answer["text"] for answer in predict(runs("texts")[0], tmp_path / "a.csv", **options)] == [
        "so, dull",
        "fine, warm",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,text\n1,fine\n2,\n3,dull\n", "line 3: the row has no text"),
        ('text\nfine\n""\ndull\n', "line 3: the row has no text"),
        ("label\na\nb\n", "--text-column"),
        ("id,stars\n1,4\n2,5\n", "no column of texts"),
        ("id,text\n1,good film\n2,fine\n3,hello, you\n", "line 4: 3 cells"),
        ("fine\ntext\ndull\n", "header or a row"),
        ("no label yet\nfine film,a\ndull film,b\n" + "so so,a\n" * 9, "title or a row"),
    ],
)
def test_no_row_is_passed_over_in_silence(runs, tmp_path, cli, content, cause):
    (tmp_path / "a.csv").write_text(content)
    assert cause in cli("predict", runs("texts")[0], tmp_path / "a.csv", status=1).err
    with pytest.raises(ValueError, match=cause):
        predict(runs("texts")[0], tmp_path / "a.csv")


@pytest.mark.parametrize("header", ["", "title,text,label\n"])
def test_the_column_that_was_trained_on_is_the_one_that_is_read(tmp_path, header):
    rows = [f"{words(n, 1)},{words(n + 99)},{'ab'[n % 2]}\n" for n in range(30)]
    (data := tmp_path / "a.csv").write_text(header + "".join(rows))
    result = train(data, run := tmp_path / "run", text_column=1, **SMALL)
    assert [answer["text"] for answer in predict(run, data)] == [words(n, 1) for n in range(30)]
    assert evaluate(run, data) == tiny.close_to(result, 1e-5)
    assert train(data, tmp_path / "again", init=run, steps=1, lr=0, quiet=True) == tiny.close_to(result, 1e-5)
    data.write_text("text,Title\nlong one,short\n" if header else "short,long one\n")
    assert [answer["text"] for answer in predict(run, data)] == ["short"]
    if header:
        data.write_text("id,text\n1,long one\n")
        with pytest.raises(ValueError, match="lacks the run's column 'title'"):
            predict(run, data)


def test_the_context_fits_the_texts_and_what_is_cut_is_marked(tmp_path, cli):
    start = words(0, 46)
    (tmp_path / "a.csv").write_text("".join(f"{start} {n},{n % 2}\n" for n in range(20)))
    train(tmp_path / "a.csv", run := tmp_path / "run", **SMALL)
    good, bad, long = predict(run, [f"{start} good", f"{start} bad", start * 2])
    assert good["probability"] != bad["probability"] and "truncated" not in good and long["truncated"]
    assert cli("predict", run, "--text", start * 2).out.endswith("\ttruncated\n")


def test_a_predictor_is_loaded_once_and_takes_every_form_of_one_image(runs, tmp_path):
    predictor = Predictor(runs("class folders")[0])
    image = pixels(3)
    Image.fromarray(image).save(file := tmp_path / "a.png")
    (expected,) = plain(predictor(file))
    with Image.open(file) as opened:
        forms = [str(file), opened, opened.convert("RGB"), image, image[..., None], image / 255, image.tolist()]
        assert bare(predictor([*forms, torch.from_numpy(image)[None] / 255])) == [expected] * 8
    assert bare(predictor(image)) == [expected] and predictor([]) == []
    assert [answer["index"] for answer in predictor(np.stack([image] * 70))] == [*range(70)]
    assert bare(predictor(np.stack([image] * 3, -1).tolist())) == [expected]
    with pytest.raises(ValueError, match="give pixels from 0 to 1"):
        predictor((image - image.mean()) / image.std())
    with pytest.raises(ValueError, match="input 1 is a NoneType"):
        predictor([image, None])


def test_a_last_text_that_could_head_totals_and_a_last_row_with_no_label_are_answered(runs, tmp_path):
    for rows in (["hi,", "dull,", "fine,", "total,"], ["hi,a", "dull,b", "fine,a", "not yet"]):
        (tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
        assert [a["text"] for a in predict(runs("texts")[0], tmp_path / "a.csv")] == [row.split(",")[0] for row in rows]


def test_a_text_in_a_list_is_never_opened_as_a_file(runs):
    run, data = runs("texts")
    assert [answer["text"] for answer in predict(run, [str(data)])] == [str(data)]
    assert len(predict(run, [data])) == len(predict(run, str(data))) == 40


def test_files_that_get_no_answer_are_named(runs, tmp_path, cli):
    Image.fromarray(pixels(0)).save(tmp_path / "a.png")
    (tmp_path / "notes.txt").touch()
    assert "notes.txt" in cli("predict", runs("class folders")[0], tmp_path).err
    (tmp_path / "phone.heic").write_text("not decoded")
    shown = cli("predict", runs("class folders")[0], tmp_path, status=1)
    assert "phone.heic" in shown.err and shown.out.count("\n") == 1


def test_no_float64_is_sent_to_an_apple_gpu(runs, monkeypatch):
    kind = load_fitted(runs("atoms")[0]).kind
    batch = kind.collate([example for n in (0, 1) for _, example in kind.inputs_of("", molecule(n))])
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    assert {tensor.dtype for tensor in batch.to(torch.device("mps"))} == {torch.int64, torch.float32, torch.bool}
