"""Study files."""

from pathlib import Path

import pytest

from training import tiny
from translution import compare
from translution.cli.compare import parse
from translution.comparison.study import study_entries

STUDIES = Path(__file__).resolve().parents[2] / "studies"
STUDY = """version = 1
title = "Widths"

[options]
dim = 8
heads = 2
depth = 1
Patch-Size = 4
steps = 4
rates = [1e-3, 1e-2]

[full-scale]
preset = "mnist"
dim = 192
epochs = 300

[[entry]]
mixer = "attention"

[[entry]]
mixer = "alpha:rank=2"
dim = 16
full-scale.dim = 384

[[entry]]
name = "as large"
mixer = "attention"
match = "parameters"
against = "alpha:rank=2"
"""


def entries(path, *flags):
    return study_entries(parse(["data", "--out", "out", "--study", str(path), *flags]))


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.toml").write_bytes(b"\xef\xbb\xbf" + STUDY.replace("\n", "\r\n").encode())
    return tmp_path / "study.toml"


@pytest.mark.parametrize(
    ("flags", "dims", "steps", "epochs", "rates"),
    [
        ("", [8, 16, 8], 4, None, (1e-3, 1e-2)),
        ("--dim 12 --epochs 2 --lr 0.1", [12, 16, 12], None, 2, ()),
        ("--full-scale", [192, 384, 192], None, 300, (1e-3, 1e-2)),
        ("--full-scale --steps 9", [192, 384, 192], 9, None, (1e-3, 1e-2)),
    ],
)
def test_flags_override_the_options_and_an_entry_overrides_both(study, flags, dims, steps, epochs, rates):
    found = [entry.options for entry in entries(study, *flags.split())]
    assert [options.architecture.dim for options in found] == dims
    assert {(o.recipe.steps, o.recipe.epochs, o.design.rates) for o in found} == {(steps, epochs, rates)}
    assert (found[0].inputs.canvas == "dynamic") == ("--full-scale" in flags)


@pytest.mark.usefixtures("untimed")
def test_entries_run_by_name_and_are_matched_to_the_one_they_name(study, tmp_path):
    data = tiny.write_arrays(tmp_path / "a.npz")
    for name in ("as large", "alpha:rank=2"):
        results = compare(data, tmp_path / "out", study=str(study), mixers=[name], seeds=1, resume=True, quiet=True)
    plain, alpha, large = results["entries"]
    assert [entry["status"] for entry in (plain, alpha, large)] == ["waiting", "done", "done"]
    assert large["parameters"] == pytest.approx(alpha["parameters"], rel=0.01) and results["title"] == "Widths"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "version = 1"),
        ("[options]", "[option]", "unexpected 'option'"),
        ("heads = 2", "head = 2", "did you mean 'heads'"),
        ("dim = 16", "dims = 16", "entry 2.*'dims'"),
        ("steps = 4", "steps = four", "not a TOML file.*line 9"),
        ('name = "as large"', "", "two entries called 'attention'"),
        ('against = "alpha:rank=2"', 'against = "alpha"', "not an earlier entry"),
    ],
)
def test_a_mistake_in_a_study_is_named(study, tmp_path, old, new, message):
    study.write_text(STUDY.replace(old, new))
    with pytest.raises((ValueError, TypeError), match=message):
        compare("data", tmp_path / "out", study=str(study))


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.toml")), ids=lambda path: path.stem)
def test_the_projects_studies_are_read_at_both_scales(path):
    small, large = entries(path), entries(path, "--full-scale")
    assert all(a.options.architecture.dim <= b.options.architecture.dim for a, b in zip(small, large, strict=True))
    assert small[0].options != large[0].options
