"""XYZ files as they are saved, and as they are damaged."""

import gzip
import re

import pytest
import torch
from torch.testing import assert_close

from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data


@pytest.fixture
def opened(tmp_path, frames):
    spare = frames[0].replace(frames[0].splitlines()[2].split()[1], "0.123456")

    def call(text, name="train.xyz", val=None, **options):
        for old in tmp_path.iterdir():
            old.unlink()
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        (tmp_path / "val.xyz").write_text(val or spare)
        return open_data(tmp_path, DataOptions(**options))

    return call


def examples(data):
    points, targets = data.splits["train"].examples(range(len(data.splits["train"])))
    return *points[:4], targets


SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "lower case": str.lower,
    "upper case": str.upper,
    "atomic numbers": lambda text: re.sub(r"(?m)^[HCO] ", lambda s: {"H ": "1 ", "C ": "6 ", "O ": "8 "}[s[0]], text),
    "blank lines at the end": lambda text: text + "\n \n\n",
    "blank lines between frames": lambda text: re.sub(r"(?m)^(\d)$", r"\n\1", text),
    "no last newline": str.strip,
    "a byte-order mark": lambda text: "\ufeff" + text,
    "tabs and indents": lambda text: re.sub(r"(?m)^(\d|[HCO] .*)$", lambda s: "  " + s[0].replace(" ", "\t"), text),
}


@pytest.mark.parametrize("change", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_as_users_save_it_reads_as_the_clean_one(opened, frames, change):
    text = "".join(frames[:12])
    assert_close(examples(opened(change(text))), examples(opened(text)), equal_nan=True, atol=0, rtol=0)


def test_gzip_reads_as_plain_and_its_cut_is_named(opened, frames):
    text = "".join(frames[:12])
    packed = gzip.compress(text.encode())
    assert_close(examples(opened(packed, "train.extxyz.gz")), examples(opened(text)), equal_nan=True)
    with pytest.raises(ValueError, match=r"truncated.*frame"):
        opened(packed[:-40], "train.xyz.gz")


DAMAGE = {
    "no key 'energy'": lambda text: text.replace("energy", "gap").replace("forces", "spins"),
    "energy is": lambda text: re.sub(r"energy=\S+", 'energy="1 2"', text),
    "count says 9 atoms, but it has": lambda text: "9" + text[1:],
    "count says 1 atoms, but it has more": lambda text: "1" + text[1:],
    "atom 1 holds NaN": lambda text: re.sub(r"\nC \S+", "\nC nan", text, count=1),
    "'Qq' is not an element": lambda text: text.replace("\nC ", "\nQq ", 1),
    "Lattice": lambda text: text.replace("energy", 'pbc="T T T" energy'),
}


@pytest.mark.parametrize(("cause", "change"), DAMAGE.items(), ids=DAMAGE)
def test_a_bad_frame_is_named_in_one_line(opened, frames, cause, change):
    with pytest.raises(ValueError, match=f"^.*frame 3.*{cause}.*$"):
        opened("".join([*frames[:2], change(frames[2]), *frames[3:12]]))


def test_a_file_cut_anywhere_in_its_last_frame_is_refused(opened, frames):
    whole, last = "".join(frames[:11]), next(frame for frame in frames if frame[0] == "3")
    for kept in range(1, len(last) - 1, 3):
        with pytest.raises(ValueError, match="frame 12"):
            opened(whole + last[:kept])


def test_skip_bad_leaves_out_a_frame_and_says_so(opened, frames):
    data = opened("".join([*frames[:12], frames[12].replace("\nC ", "\nQq ")]), skip_bad=True)
    assert len(data.splits["train"]) == 12
    assert any("frame 13" in note for note in data.notes)


def test_an_element_unseen_in_training_is_named(opened, frames, tmp_path):
    text, strange = "".join(frames[:12]), frames[0] + frames[1].replace("\nC ", "\nSi ")
    with pytest.raises(ValueError, match="frame 2 has the element Si"):
        opened(text, val=strange)
    run = opened(text)
    (tmp_path / "val.xyz").write_text(strange)
    with pytest.raises(ValueError, match="frame 2 has the element Si"):
        reopen_data(tmp_path, run)


def test_references_are_taken_off_in_float64(opened, frames):
    data = opened("".join(frames))
    found, (elements, _, present, _, targets) = data.kind, examples(data)
    assert (found.elements, found.pool, found.forces) == ((1, 6, 8), "sum", "forces")
    references = (torch.tensor(found.references, dtype=torch.float64)[elements, 0] * present).sum(1)
    energies = torch.tensor([float(re.search(r"energy=(\S+)", frame)[1]) for frame in frames], dtype=torch.float64)
    assert_close(references + targets[:, 0].double() * found.task.target_std[0], energies, atol=1e-6, rtol=0)


def test_another_target_is_averaged_and_has_no_forces(opened, frames):
    found = opened("".join(frames), label_column="SIZE").kind
    assert (found.pool, found.forces) == ("mean", None)


def test_an_unclear_target_asks_for_its_key(opened, frames):
    with pytest.raises(ValueError, match=r"gap, size.*--label-column"):
        opened("".join(frames).replace("energy", "gap"))


@pytest.mark.parametrize(("old", "new"), [("pos:", "coords:"), ("species:", "element:")])
def test_columns_that_ase_would_read_as_zeros_are_refused(opened, frames, old, new):
    with pytest.raises(ValueError, match=r"frame 1.*Properties lack"):
        opened("".join(frames[:12]).replace(old, new))


def test_keys_that_only_look_like_ases_own_are_read(opened, frames):
    text = "".join(frames[:12])
    odd = text.replace("size=", "lattice=fcc properties=energy size=")
    assert_close(examples(opened(odd)), examples(opened(text)), equal_nan=True)


def test_an_isolated_atom_without_forces_does_not_decide_for_the_other_frames(opened, frames):
    assert opened("1\nenergy=-13.6\nH 0 0 0\n" + "".join(frames[:12])).kind.forces == "forces"
