"""Order, copies and edits of the data move no example across the cut."""

from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.kinds import KINDS, LABELLED, words
from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data

FIRST = [*range(48)]
EDITS = st.tuples(
    st.permutations(FIRST), st.integers(0, 6), st.lists(st.sampled_from(FIRST), max_size=9), st.integers(0, 12)
).map(lambda edit: edit[0][edit[1] :] + edit[2] + [*range(100, 100 + edit[3])])


def sides(data):
    """The contents on each side, read from the examples and not from their keys."""

    def contents(split):
        if hasattr(split, "ranges"):
            text = b"|".join(split.corpus.read(start, stop).tobytes() for start, stop in split.ranges)
            return {text[n : n + 24] for n in range(len(text) - 24) if not {*b"|\n"} & {*text[n : n + 24]}}
        return {np.asarray(getattr(raw := split.source.read(index), "rows", raw)).tobytes() for index in split.members}

    return [contents(data.splits[name]) for name in ("train", "val")]


@pytest.mark.parametrize("name", KINDS)
def test_shuffling_copying_adding_and_removing_move_no_other_example(name, tmp_path):
    kind, options, folders = KINDS[name], DataOptions(**KINDS[name].options), (tmp_path / str(n) for n in count())
    run = open_data(kind.write(next(folders), FIRST), options)
    train, val = sides(run)
    assert val and not train & val

    @settings(max_examples=6)
    @given(EDITS)
    def check(numbers):
        path = kind.write(next(folders), numbers)
        for again in (open_data(path, options), open_data(path, options, earlier=run), reopen_data(path, run)):
            trained, held = sides(again)
            assert not (trained & held or trained & val or held & train)

    check()


@pytest.mark.parametrize("name", KINDS)
def test_the_seed_and_the_fraction_choose_the_cut(name, tmp_path):
    path = KINDS[name].write(tmp_path / "data", FIRST)
    usual, other, more = (
        sides(open_data(path, DataOptions(**KINDS[name].options, **options)))[1]
        for options in ({}, {"split_seed": 1}, {"val_fraction": 0.4})
    )
    assert usual != other and len(more) > 2 * len(usual)


def test_the_share_held_out_is_the_fraction(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(20_000).repeat(25).reshape(-1, 5, 5), y=np.arange(20_000) % 2)
    assert len(open_data(tmp_path).splits["val"]) == pytest.approx(2000, abs=130)  # three deviations
    (tmp_path / "a.txt").write_text(words(0, 9000))
    val = open_data(tmp_path / "a.txt").splits["val"]
    assert len(val.ranges) == 1 and val.tokens == pytest.approx(4500, rel=0.2)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=6).filter(lambda sizes: max(sizes) > 1), st.integers(0, 99))
@settings(max_examples=30)
def test_every_class_is_trained_on_and_something_is_held_out(tmp_path, sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    np.savez(tmp_path / "a.npz", x=np.arange(len(labels)).repeat(25).reshape(-1, 5, 5), y=labels)
    data = open_data(tmp_path, DataOptions(val_fraction=0.9 if seed % 2 else 0.01, split_seed=seed))
    assert {*data.splits["train"].targets} == {*labels} and len(data.splits["val"])
    assert reopen_data(tmp_path, data).fingerprint == data.fingerprint


def test_copies_with_other_labels_spacing_or_metadata_fall_on_one_side(tmp_path):
    forms = (str, str.upper, lambda text: text.replace(" ", "  "))
    (tmp_path / "a.csv").write_text(
        "".join(f"{form(words(n))},{k % 2}\n" for n in range(60) for k, form in enumerate(forms))
    )
    train, val = ({*split.members // 3} for split in open_data(tmp_path / "a.csv").splits.values())
    assert val and not train & val
    for n in range(60):
        for copy in "ab":
            (tmp_path / "photos" / copy).mkdir(parents=True, exist_ok=True)
            LABELLED["class folders"].value(n).save(tmp_path / "photos" / copy / f"{n:02}.jpg", comment=copy)
    train, val = ({*split.members % 60} for split in open_data(tmp_path / "photos").splits.values())
    assert val and not train & val


def test_what_a_named_split_holds_is_not_trained_on(tmp_path):
    for name, numbers in (("train", range(40)), ("val", range(36, 50)), ("test", [0, 60, 61])):
        LABELLED["class folders"].write(tmp_path / name, numbers)
    data = open_data(tmp_path)
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 35, "val": 14, "test": 3}
    assert (
        reopen_data(tmp_path, data).fingerprint
        == reopen_data(tmp_path, data, resuming=True).fingerprint
        == data.fingerprint
    )


def test_new_data_is_scored_whole_but_for_what_the_run_trained_on(tmp_path):
    kind = LABELLED["texts"]
    run = open_data(kind.write(tmp_path / "first", FIRST))
    seen = run.splits["train"].members[:3].tolist()
    assert len(reopen_data(kind.write(tmp_path / "new", range(100, 130)), run).split()) == 30
    mixed = reopen_data(kind.write(tmp_path / "mixed", [*seen, *range(100, 130)]), run)
    assert len(mixed.split()) == 30 and any("Not scoring 3 texts" in note for note in mixed.notes)
    with pytest.raises(ValueError, match="no split 'val'"):
        reopen_data(kind.write(tmp_path / "seen", seen), run).split("val")


def test_a_later_run_never_validates_on_what_an_earlier_one_trained_on(tmp_path):
    kind = LABELLED["images"]
    first = open_data(kind.write(tmp_path / "first", FIRST), DataOptions(split_seed=5))
    second = open_data(kind.write(tmp_path / "second", range(100, 140)), earlier=first)
    third = open_data(kind.write(tmp_path / "third", range(140)), DataOptions(val_fraction=0.5), earlier=second)
    assert not sides(third)[1] & (sides(first)[0] | sides(second)[0])
    assert sides(third)[1] >= sides(first)[1] | sides(second)[1]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + words(1, 2000),
        lambda text: text[3000:],
        lambda text: "a new first line\n" + text,
        lambda text: text[9000:] + text[:9000],
        lambda text: text * 4,
    ],
    ids=["appended", "shortened", "prepended", "reordered", "repeated"],
)
def test_an_edited_text_keeps_its_held_out_passage(tmp_path, edit):
    (tmp_path / "a.txt").write_text(words(0, 4000))
    (tmp_path / "b.txt").write_text(edit(words(0, 4000)))
    run = open_data(tmp_path / "a.txt")
    train, val = sides(run)
    for again in (open_data(tmp_path / "b.txt", earlier=run), reopen_data(tmp_path / "b.txt", run)):
        trained, held = sides(again)
        assert len(held & val) > 0.8 * len(val) and not held & (train | trained)


@pytest.mark.parametrize("change", [lambda x: x / 255, lambda x: x[..., None].repeat(3, -1)], ids=["unit", "colour"])
def test_rescaled_or_recoloured_pixels_are_the_same_examples(tmp_path, change):
    run = open_data(LABELLED["images"].write(tmp_path / "first", FIRST))
    np.savez(tmp_path / "b.npz", x=change(np.load(run.path)["x"]), y=np.array(FIRST) % 2)
    again = open_data(tmp_path / "b.npz", earlier=run)
    assert again.splits["val"].members.tolist() == run.splits["val"].members.tolist()
