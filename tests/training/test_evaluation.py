import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import (
    balanced_accuracy_score,
    precision_recall_fscore_support,
    roc_auc_score,
    top_k_accuracy_score,
)

from training import tiny
from translution import load
from translution.data.pipeline import open_data
from translution.inference.evaluation import evaluate
from translution.tasks.metrics import auc
from translution.training.loop import train


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=30))
def test_auc_equals_scikit_learns_with_ties(pairs):
    scores, labels = zip(*pairs, strict=True)
    expected = pytest.approx(roc_auc_score(labels, scores)) if len(set(labels)) == 2 else None
    assert auc(torch.tensor(scores).float(), torch.tensor(labels)) == expected


@pytest.mark.parametrize("classes", [2, 8])
def test_a_classifiers_metrics_equal_independent_ones_at_any_batch_size(classes, tmp_path):
    data = tiny.write_arrays(tmp_path / "data.npz", classes=classes, val=37)
    result = train(data, tmp_path / "run", **tiny.IMAGES | {"steps": 1}, dropout=0.5)
    inputs, targets = open_data(data).splits["val"].examples(range(37))
    logits = load(tmp_path / "run")(inputs).detach()
    expected = {
        "examples": 37,
        "loss": F.cross_entropy(logits, targets).item(),
        "accuracy": (logits.argmax(1) == targets).double().mean().item(),
        "balanced_accuracy": balanced_accuracy_score(targets, logits.argmax(1)),
        "baseline": targets.bincount().max().item() / 37,
    }
    by_class = precision_recall_fscore_support(targets, logits.argmax(1), zero_division=math.nan)
    for figure, values in zip(("precision", "recall", "f1", "examples"), by_class, strict=True):
        expected |= {f"{figure}/{name}": value for name, value in enumerate(values) if not math.isnan(value)}
    if classes == 2:
        expected["auc"] = roc_auc_score(targets, logits.softmax(1)[:, 1])
    else:
        expected["top5"] = top_k_accuracy_score(targets, logits, k=5)
    chances, answers = logits.softmax(1).max(1)
    gaps = [(chances - (answers == targets).float())[(15 * chances).long() == own].sum().abs() for own in range(15)]
    expected["calibration_error"] = sum(gaps).item() / len(targets)
    assert result == pytest.approx(expected, rel=1e-5)
    for batch_size in (1, 64):
        assert evaluate(tmp_path / "run", data, batch_size=batch_size) == pytest.approx(expected, rel=1e-5)
    assert evaluate(tmp_path / "run", data, split="test")["examples"] == 7
    assert evaluate(tmp_path / "run", data, examples=5)["examples"] == 5


def test_perplexity_counts_every_token_once_and_names_its_unit(text, tmp_path):
    train(text, tmp_path / "run", **tiny.TEXT)
    passage = "abcdé abc, and 21 more"
    ids = torch.tensor([list(passage.encode())])
    model = load(tmp_path / "run")
    total = sum(
        F.cross_entropy(model(ids[:, :-1][:, i : i + 8])[0], ids[0, 1:][i : i + 8], reduction="sum").item()
        for i in range(0, 22, 8)
    )
    result = evaluate(tmp_path / "run", tiny.write_text(tmp_path / "other.txt", passage))
    expected = {"examples": 3, "loss": total / 22, "perplexity": math.exp(total / 22), "unit": "byte", "tokens": 22}
    assert result == tiny.close_to(expected | {"bits_per_byte": total / 22 / math.log(2)}, 1e-5)


def test_a_missing_class_shifts_no_label(tmp_path):
    photos = tiny.write_folders(tmp_path / "photos", names=("a", "b", "c"))
    train(photos, tmp_path / "run", **tiny.IMAGES | {"steps": 40, "dim": 16}, lr=2e-2)
    shutil.rmtree(photos / "b")
    assert evaluate(tmp_path / "run", photos)["accuracy"] == 1
    (photos / "c").rename(photos / "d")
    with pytest.raises(ValueError, match="class 'd'"):
        evaluate(tmp_path / "run", photos)


def test_the_canvas_can_change_and_grow(arrays, tmp_path):
    options = tiny.IMAGES | {"mixer": "alpha:rank=2,sharing=clip,radius=1", "canvas": "static", "image_size": 12}
    static = train(arrays, tmp_path, **options)
    assert evaluate(tmp_path, arrays) == pytest.approx(static)
    moved = evaluate(tmp_path, arrays, canvas="dynamic")
    assert moved == evaluate(tmp_path, arrays, canvas="dynamic")
    assert len({static["loss"], moved["loss"], evaluate(tmp_path, arrays, image_size=(16, 20))["loss"]}) == 3


@pytest.mark.parametrize(
    ("mixer", "smaller", "larger"),
    [
        ("alpha:rank=2", True, False),
        ("translution:sharing=log,radius=1", True, True),
        ("attention", False, False),
        ("alpha:rank=2,sharing=wrap", False, False),
    ],
)
def test_other_image_sizes_work_or_point_to_resize(mixer, smaller, larger, arrays, tmp_path):
    train(arrays, tmp_path, **tiny.IMAGES | {"mixer": mixer, "steps": 1})
    for size, works in ((4, smaller), (12, larger)):
        if not works:
            with pytest.raises(ValueError, match=f"built for 8x8 and cannot take {size}x{size}.*--resize"):
                evaluate(tmp_path, arrays, image_size=size)
        assert math.isfinite(evaluate(tmp_path, arrays, image_size=size, resize=not works)["loss"])


def test_a_longer_context_scores_the_same_tokens(text, tmp_path):
    short = train(text, tmp_path / "log", **tiny.TEXT | {"mixer": "alpha:rank=2,sharing=log,radius=2"})
    long = evaluate(tmp_path / "log", text, context=32)
    assert (long["tokens"], long["examples"]) == (short["tokens"], math.ceil(short["tokens"] / 32))
    train(text, tmp_path / "plain", **tiny.TEXT)
    with pytest.raises(ValueError, match="built for 8 and cannot take 32"):
        evaluate(tmp_path / "plain", text, context=32)
    assert evaluate(tmp_path / "plain", text, context=32, resize=True)["tokens"] == short["tokens"]
