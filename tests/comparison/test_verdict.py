import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from training import tiny
from translution import compare
from translution.cli import main
from translution.comparison.verdict import paired_p, verdict

BASE = {key: value for key, value in tiny.IMAGES.items() if key != "mixer"}


def results(metric="accuracy", **scores):
    """A run gains its score in four equal parts, ten seconds apart, from 0.4."""

    def run(seed, score):
        metrics = {"accuracy": score, "auc": 1.5 - score, "baseline": 0.5, "examples": 1000}
        progress = [[n, 10.0 * n, 0.4 + (metrics[metric] - 0.4) * n / 4] for n in range(1, 5)]
        return {"seed": seed, "val": metrics, "test": metrics, "progress": progress}

    shared = {"status": "done", "steps": 4, "step_seconds": 10, "options": {"match": "steps"}}
    entries = [
        {"name": name, "runs": [run(*pair) for pair in enumerate(own)], **shared} for name, own in scores.items()
    ]
    return {"split": "test", "metric": metric, "entries": entries}


def test_a_clear_win_is_found_by_pairing_the_seeds():
    assert verdict(results(weak=[0.6, 0.7, 0.8], strong=[0.71, 0.82, 0.9])) == [
        "strong is best: test accuracy 81.00% ± 9.54.",
        "Its lead over weak, 11.00 points, is beyond the noise (paired t-test over 3 seeds, p = 0.0027).",
        "The trivial baseline, always answering the commonest class, has accuracy 50.00%.",
        "Training time to reach weak's final validation accuracy 70.00%, at most: strong 30 s, weak 40 s.",
    ]


@pytest.mark.parametrize("other", [[0.72, 0.68, 0.71], [0.7, 0.7, 0.7], [0.701, 0.701, 0.701]])
def test_a_tie_has_no_winner(other):
    first, second, *_ = verdict(results(a=[0.7, 0.7, 0.7], b=other))
    assert "no clear winner" in first and "within the noise" in second


def test_a_single_seed_has_no_winner():
    first, second, *_ = verdict(results(a=[0.6], b=[0.9]))
    assert first.startswith("b has the best score, but") and "rests on one seed" in second


def test_a_collapsed_model_is_named_and_sets_no_goal():
    lines = verdict(results(a=[0.5, 0.5], b=[0.8, 0.81], c=[0.7, 0.7]))
    assert [line for line in lines if "Warning" in line] == ["Warning: a does no better than the baseline."]
    assert "reach c's final" in lines[-1]
    assert verdict(results(a=[0.5, 0.5], b=[0.5, 0.5]))[0].startswith("No mixer beats the trivial baseline")


def test_many_rivals_are_grouped():
    lines = verdict(results(a=[0.9, 0.9], b=[0.8] * 2, c=[0.8] * 2, d=[0.8] * 2, e=[0.6, 0.9], f=[0.6] * 2))
    assert lines[4:6] == ["Its lead may be noise over e.", "Its lead is beyond the noise over f."]


def test_the_metric_ranks():
    lines = verdict(results("auc", a=[0.5, 0.5], b=[0.8, 0.8]))
    assert lines[0].startswith("a is best: test AUC 1.000") and "has AUC 0.5000" in lines[2]


def test_unequal_time_is_stated():
    found = results(a=[0.6, 0.6], b=[0.8, 0.8])
    found["entries"][1]["step_seconds"] = 25
    assert "b trained 2.5 times as long as a" in verdict(found)[-1]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(-50, 50), min_size=2, max_size=30).filter(lambda xs: len(set(xs)) > 1))
def test_the_p_value_is_scipys(differences):
    stats = pytest.importorskip("scipy.stats")
    assert paired_p(differences) == pytest.approx(stats.ttest_1samp(differences, 0).pvalue, abs=1e-9)


@pytest.mark.usefixtures("untimed")
def test_with_no_mixers_the_depthwise_layer_meets_rope_at_equal_time(tmp_path, capsys):
    data = tiny.write_arrays(tmp_path / "stripes.npz")
    entries = compare(data, tmp_path / "timed", **BASE, seeds=1)["entries"]
    assert [(entry["name"], entry["steps"]) for entry in entries] == [("depthwise", 6), ("attention:position=rope", 18)]
    assert main(["compare", str(data), "--out", str(tmp_path / "out"), *tiny.flags(BASE), "--match", "steps"]) == 0
    printed = capsys.readouterr().out
    assert printed.index("trivial baseline") < printed.index("| mixer") and " 18 |" not in printed


@pytest.mark.usefixtures("untimed")
def test_the_baseline_of_text_is_its_unigram_perplexity(tmp_path):
    (tmp_path / "text.txt").write_text("aabc" * 2000)
    sizes = {"dim": 8, "depth": 1, "heads": 2, "context": 8, "steps": 2, "seeds": 1}
    found = compare(tmp_path / "text.txt", tmp_path / "out", mixers=["attention"], quiet=True, **sizes)
    assert found["entries"][0]["runs"][0]["val"]["baseline"] == pytest.approx(math.sqrt(8), rel=0.01)
    assert "Warning: attention does no better than the baseline." in verdict(found)


@pytest.mark.usefixtures("untimed")
def test_steps_beat_the_epochs_of_a_study_and_of_its_entries(tmp_path):
    entries = "[[entry]]\nmixer = 'attention'\n[[entry]]\nmixer = 'fnet'\nepochs = 3\n"
    (tmp_path / "study.toml").write_text(f"version = 1\n[options]\nepochs = 2\nseeds = 1\n{entries}")
    found = compare(
        tiny.write_arrays(tmp_path / "stripes.npz"), tmp_path / "out", study=str(tmp_path / "study.toml"), **BASE
    )
    assert [entry["steps"] for entry in found["entries"]] == [6, 6]
