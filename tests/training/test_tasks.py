"""Regression and multi-label classification from files to predictions, and what the commands say of a task."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as sk

from training import tiny
from translution import compare, evaluate, predict, train

LEARN = {"steps": 120, "lr": 2e-2, "dim": 16, "depth": 1, "batch_size": 16, "quiet": True, "device": "cpu"}
TAGS = "top", "low"


def examples(count, seed):
    """Two flags and two quantities for each example."""
    random = np.random.default_rng(seed)
    flags = random.random((count, 2)) < [0.6, 0.3]
    return flags, np.stack([1000 + 50.5 * flags[:, 0], -0.25 * flags[:, 1] + 0.125 * flags[:, 0]], 1)


def pictures(flags):
    images = np.random.default_rng(0).integers(0, 40, (len(flags), 8, 8), dtype=np.uint8)
    images[flags[:, 0], 0::4] += 200
    images[flags[:, 1], 2::4] += 200
    return images


def write(kind, task, folder):
    """Returns the data, the file of its validation examples, their right answers, and the options that it needs."""
    arrays = {}
    for seed, (split, count) in enumerate({"train": 48, "val": 21}.items()):
        flags, values = examples(count, seed)
        truth = values if task == "regression" else flags
        if kind in ("images", "sequences"):
            inputs = pictures(flags)
            if kind == "sequences":
                inputs = inputs.transpose(0, 2, 1).astype(np.float32)
                inputs[::3, 5:] = np.nan
            arrays |= {f"{split}_images": inputs, f"{split}_labels": truth}
            np.save(folder / "new.npy", inputs)
            continue
        lines = [("text" if kind == "texts" else "file") + (",price,size" if task == "regression" else ",tags")]
        for index, (image, row, numbers) in enumerate(zip(pictures(flags), flags, values, strict=True)):
            first = f"{'-x'[int(row[0])] * 3} {'.y'[int(row[1])] * 3} {index}"
            if kind == "table":
                Image.fromarray(image).save(folder / (first := f"{split}{index}.png"))
            tags = "|".join(tag for tag, has in zip(TAGS, row, strict=True) if has)
            lines.append(f"{first},{numbers[0]},{numbers[1]}" if task == "regression" else f"{first},{tags}")
        (folder / f"{split}.csv").write_text("\n".join(lines))
    if arrays:
        np.savez(folder / "data.npz", **arrays)
        options = {"layout": "NTC"} if kind == "sequences" else {"patch_size": 4}
        return folder / "data.npz", folder / "new.npy", truth, options
    options = {"context": 16} if kind == "texts" else {"patch_size": 4, "image_size": 8}
    options |= {"label_column": "price,size"} if task == "regression" else {}
    return folder, folder / "val.csv", truth if task == "regression" else truth[:, ::-1], options


@pytest.mark.parametrize("kind", ["images", "sequences", "table", "texts"])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_a_task_is_learnt_and_its_metrics_are_those_of_its_predictions(task, kind, tmp_path):
    (tmp_path / "data").mkdir()
    data, new, truth, options = write(kind, task, tmp_path / "data")
    result = train(data, tmp_path / "run", mixer="depthwise", heads=2, **LEARN, **options)
    found = [answer.get("values") or answer["probabilities"] for answer in predict(tmp_path / "run", new)]
    values, names = np.array([[*answer.values()] for answer in found]), [*found[0]]
    if task == "regression":
        expected = {
            "mae": sk.mean_absolute_error(truth, values),
            "rmse": sk.mean_squared_error(truth, values) ** 0.5,
            "r2": sk.r2_score(truth, values),
            "baseline": truth.var(0).mean() ** 0.5,
            f"mae/{names[1]}": sk.mean_absolute_error(truth[:, 1], values[:, 1]),
        }
        assert result["r2"] > 0.95
    else:
        constants = ([0, 1], [1, 0], [1, 1])
        expected = {
            "micro_f1": sk.f1_score(truth, values > 0.5, average="micro"),
            "macro_f1": sk.f1_score(truth, values > 0.5, average="macro"),
            "baseline": max(sk.f1_score(truth, [answer] * len(truth), average="micro") for answer in constants),
            f"examples/{names[1]}": truth[:, 1].sum(),
        }
        assert result["macro_f1"] > 0.95
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-2)
    assert evaluate(tmp_path / "run", data, batch_size=5) == pytest.approx(result, rel=1e-2, abs=1e-5)


@pytest.mark.parametrize(("task", "metric"), [("regression", "rmse"), ("multilabel", "micro_f1")])
def test_a_task_resumes_bit_equal_and_is_compared_by_its_own_metric(task, metric, tmp_path):
    data = write("images", task, tmp_path)[0]
    result = train(data, tmp_path / "whole", **tiny.NOISY)
    tiny.interrupt(data, tmp_path / "run", 3, **tiny.NOISY)
    assert train(data, tmp_path / "run", **tiny.NOISY, resume=True) == result
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")

    options = {key: value for key, value in tiny.NOISY.items() if key != "mixer"}
    results = compare(data, tmp_path / "both", **options, mixers=[tiny.MODEL["mixer"], "attention"], seeds=1)
    assert results["metric"] == metric
    assert results["entries"][0]["runs"][0]["val"] == result


def test_predict_prints_values_in_the_labels_units_and_every_class_that_is_present(cli, tmp_path):
    lines = {}
    for task in ("regression", "multilabel"):
        (folder := tmp_path / task).mkdir()
        data, new, truth, options = write("table", task, folder)
        train(data, tmp_path / f"{task}-run", mixer="depthwise", heads=2, **LEARN, **options)
        rows = [line.split("\t") for line in cli("predict", tmp_path / f"{task}-run", new).out.splitlines()]
        objects = map(json.loads, cli("predict", tmp_path / f"{task}-run", new, "--json").out.splitlines())
        lines[task] = zip(rows, objects, truth, strict=True)
    for row, fields, (price, size) in lines["regression"]:
        assert row[1::2] == [*fields["values"]] == ["price", "size"]
        assert [*map(float, row[2::2])] == [pytest.approx(price, abs=10), pytest.approx(size, abs=0.06)]
    for row, fields, flags in lines["multilabel"]:
        assert {*row[1::2]} == {*fields["classes"]} == {*np.array(sorted(TAGS))[flags]}


def test_train_says_what_it_understood_and_a_model_of_the_commonest_class_is_pointed_out(cli, tmp_path):
    labels = np.repeat(["ok", "worn", "broken"], [380, 16, 4])
    blank = np.random.default_rng(0).integers(0, 255, (400, 8, 10), dtype=np.uint8)
    np.savez(data := tmp_path / "parts.npz", images=blank, labels=labels)
    shown = cli("train", data, "--out", tmp_path / "run", "--steps", 10, "--lr", 0.03, *tiny.flags(tiny.MODEL))
    assert "classification into 3 classes: 'ok' 9" in shown.err
    assert "images of 8x10, with 1 channel" in shown.err
    assert "NO BETTER than the baseline" in shown.out
    result = json.loads(cli("evaluate", tmp_path / "run", data, "--split", "train", "--json").out)
    assert result["accuracy"] == result["baseline"] == pytest.approx(0.95, abs=0.015)
    assert result["balanced_accuracy"] == pytest.approx(1 / 3)
    assert (result["recall/ok"], result["recall/worn"], result["recall/broken"]) == (1, 0, 0)
    assert "| worn" in cli("evaluate", tmp_path / "run", data).err


def test_labels_and_file_names_stay_text(cli, tmp_path):
    photos = tiny.write_folders(tmp_path / "photos", names=("=1+1", "@b"))
    cli("train", photos, "--out", tmp_path / "run", "--steps", 1, *tiny.flags(tiny.MODEL))
    odd = (photos / "@b/1.png").rename(tmp_path / "a\x1b[2J\tb.png")
    shown = cli("predict", tmp_path / "run", odd, "--top", 2)
    place, *cells = shown.out.rstrip("\n").split("\t")
    assert "\x1b" not in place
    assert sorted(cells[::2]) == ["'=1+1", "'@b"]
    assert json.loads(cli("predict", tmp_path / "run", odd, "--json").out)["file"] == str(odd)
