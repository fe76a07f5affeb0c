"""Each page's `translution` commands run in its order, for two steps, on made-up files of the names that it uses."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import stand_ins
from translution.cli import bench
from translution.comparison import matching

ROOT = Path(__file__).parents[2]
# What a page takes as done.
EARLIER = {
    "commands.md": [
        "train photos/ --out runs/photos",
        "train mnist --canvas dynamic --out runs/moving",
        "train reviews.csv --out runs/reviews",
    ],
    "huggingface.md": [
        "train novels/ --out runs/novels",
        "export runs/novels --format transformers --out tuned/checkpoint-100",
    ],
    "pictures.md": ["train plays.txt --out runs/plays"],
    "training.md": ["train cifar/ --out runs/cifar"],
}
# Placeholders, and what would be downloaded.
REPLACED = {"MIXER": "alpha:sharing=log,radius=8", "gpt2": "bpe:300", "google-bert/bert-base-uncased": "bpe:300"}
SHORTER = {
    "demo": "--steps 2",
    "train": "--steps 2 --batch-size 4",
    "compare": "--steps 2 --batch-size 4 --seeds 1 --match steps",
}


def commands(page):
    """Those of its shell blocks, and those that fill a table's cell and name a run."""
    text = page.read_text(encoding="utf-8")
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    lines = re.findall(r"^ *translution ([^>\n]*)", blocks, re.MULTILINE)
    return lines + re.findall(r"\| `translution ([^`]* runs/[^`]*)` \|", text)


def shortened(line):
    name, *args = [REPLACED.get(word, word) for word in shlex.split(line, comments=True)]
    for flag in ("--time", "--steps", "--epochs", "--seeds") * (name in SHORTER):
        if flag in args:
            del args[args.index(flag) : args.index(flag) + 2]
    return [name, *args, *SHORTER.get(name, "").split(), *["--steps", "4"] * ("--resume" in args)]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if commands(page)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for write in (stand_ins.write_images, stand_ins.write_arrays, stand_ins.write_texts, stand_ins.write_atoms):
        write(rng, root)
    (root / "study.toml").write_text(
        re.search(r"```toml\n(.*?)```", (ROOT / "docs/compare.md").read_text("utf-8"), re.DOTALL)[1], "utf-8"
    )
    shutil.copytree(ROOT / "studies", root / "studies")
    return root


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run(page, files, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    monkeypatch.setattr(matching, "TIMING_SECONDS", 0.01)
    for line in [*EARLIER.get(page.name, []), *commands(page)]:
        name, *args = shortened(line)
        if name == "bench":  # it takes minutes, and tests/bench runs its suites
            assert bench.parse(args)
        else:
            cli(name, *args)
