import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from stand_ins import idx_bytes
from training import tiny
from translution import load
from translution.cli import COMMANDS, main
from translution.cli import train as train_command
from translution.models.families.gpt import GPT
from translution.training import loop

LEARN = {"steps": 40, "lr": 2e-2, "dim": 16}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Photos and a text, and a run on each that has been moved since."""
    root = tmp_path_factory.mktemp("my données")
    for data, name, options in [
        (tiny.write_folders(root / "photos"), "classifier", tiny.IMAGES),
        (tiny.write_text(root / "corpus.txt"), "writer", tiny.TEXT),
    ]:
        assert main(["train", str(data), "--out", str(root / "run"), *tiny.flags(options | LEARN)]) == 0
        (root / "run").rename(root / name)
    return root


def test_idx_files_train_on_a_static_canvas_and_are_scored_on_a_dynamic_one(cli, tmp_path):
    for name, count in (("train", 30), ("t10k", 8)):
        images, labels = tiny.stripes(count, 3)
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
        (tmp_path / f"{name}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    run = tmp_path / "run"
    shown = cli("train", tmp_path, "--out", run, "--canvas", "static", "--steps", 2, *tiny.flags(tiny.MODEL))
    assert "no validation split" in shown.err
    assert "accuracy" in shown.out
    assert load(run).config.image_size == (24, 24)
    static = json.loads(cli("evaluate", run, tmp_path, "--json", "--split", "test").out)
    moved = json.loads(cli("evaluate", run, tmp_path, "--json", "--split", "test", "--canvas", "dynamic").out)
    assert static.keys() >= {"examples", "loss", "accuracy", "balanced_accuracy", "baseline", "recall/0"}
    assert static["examples"] == moved["examples"] == 8
    assert static["loss"] != moved["loss"]
    assert f"({json.loads(cli('evaluate', run, tmp_path, '--json').out)['examples']} examples)" in shown.out


def test_evaluate_gives_perplexity_with_its_unit(cli, home):
    result = json.loads(cli("evaluate", home / "writer", home / "corpus.txt", "--json").out)
    assert result.keys() == {"examples", "loss", "perplexity", "bits_per_byte", "unit", "tokens"}
    assert re.search(r"perplexity 1\.\d+ per byte", cli("evaluate", home / "writer", home / "corpus.txt").out)


def test_predict_names_the_classes_of_files_folders_and_arrays(cli, home, tmp_path):
    rows = [line.split("\t") for line in cli("predict", home / "classifier", home / "photos").out.splitlines()]
    assert len(rows) == 18
    assert all(Path(file).parent.name == name and float(chance) > 0.5 for file, name, chance in rows)
    np.save(tmp_path / "two.npy", tiny.stripes(2, 3)[0])
    shown = cli(
        "predict", home / "classifier", home / "photos/猫 cat/2.png", tmp_path / "two.npy", "--json", "--top", 9
    )
    found = [json.loads(line) for line in shown.out.splitlines()]
    assert [(row.get("index"), row["class"]) for row in found] == [(None, "猫 cat"), (0, "ant"), (1, "bee")]
    assert sum(entry["probability"] for entry in found[0]["top"]) == pytest.approx(1)


def test_predict_sees_a_rotated_colour_photo_as_a_viewer_does(cli, home, tmp_path):
    upright = home / "photos/bee/1.png"
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(upright) as image:
        image.convert("RGBA").rotate(90).save(tmp_path / "side\tways.PNG", exif=exif)
    lines = cli("predict", home / "classifier", upright, tmp_path / "side\tways.PNG").out.splitlines()
    assert lines[0].split("\t")[1:] == lines[1].split("\t")[1:]


def test_predict_names_a_bad_file_and_still_does_the_rest(cli, home, tmp_path):
    (tmp_path / "empty.png").touch()
    shown = cli("predict", home / "classifier", tmp_path / "empty.png", home / "photos/ant/0.png", status=1)
    assert "\tant\t" in shown.out
    assert "empty.png" in shown.err
    assert shown.err.count("\n") == 1


def test_generate_continues_past_the_context_in_whole_characters(cli, home):
    shown = cli("generate", home / "writer", "--prompt", "abc", "--temperature", 0, "--max-new-tokens", 18)
    assert shown.out == "abcdé abcdé abcdé \n"
    wild = ["generate", home / "writer", "--prompt", "a", "--temperature", 5, "--max-new-tokens", 20, "--top-p", 0.9]
    assert cli(*wild, "--seed", 1).out == cli(*wild, "--seed", 1).out != cli(*wild, "--seed", 2).out
    assert cli(*wild, "--top-k", 1).out.startswith("abcdé abc")


def test_generate_prints_each_token_before_choosing_the_next(cli, home, capsys, monkeypatch):
    forward, printed = GPT.forward, []
    monkeypatch.setattr(GPT, "forward", lambda *a, **k: printed.append(capsys.readouterr().out) or forward(*a, **k))
    cli("generate", home / "writer", "--prompt", "a", "--temperature", 0, "--max-new-tokens", 3)
    assert printed == ["a", "b", "c"]


def test_a_run_keeps_its_tokenizer_for_generating_and_fine_tuning(cli, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2, "three": 3, "</s>": 4}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "words.json"))
    corpus = tiny.write_text(tmp_path / "corpus.txt", "one two three </s> " * 50)
    run = tmp_path / "run"
    cli("train", corpus, "--out", run, "--tokenizer", tmp_path / "words.json", *tiny.flags(tiny.TEXT | LEARN))
    (tmp_path / "words.json").unlink()
    assert "per token" in cli("train", corpus, "--out", tmp_path / "tuned", "--init", run, "--steps", 1).out
    shutil.rmtree(run)
    corpus.unlink()
    assert cli("generate", tmp_path / "tuned", "--prompt", "one", "--temperature", 0).out == "one two three\n"


def test_flags_override_a_preset_even_with_a_plain_default():
    args = ["--patch-size", "8x4", "data", "--out", "run", "--preset", "imagenet", "--lr", "0.001", "--no-flip"]
    options = train_command.parse([*args, "--steps", "5"])
    assert (options.data, options.architecture.patch_size, options.inputs.image_size) == ("data", (8, 4), (224,))
    assert (options.recipe.lr, options.recipe.steps, options.recipe.batch_size) == (1e-3, 5, 256)
    assert (options.augmentation.flip, options.augmentation.crop) == (False, True)
    assert train_command.parse([*args, "--epochs", "2"]).recipe.epochs == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_says_how_to_carry_on(number, cli, home, tmp_path, monkeypatch):
    command = ["train", home / "corpus.txt", "--out", tmp_path, *tiny.flags(tiny.TEXT)]
    with monkeypatch.context() as patch:
        patch.setattr(loop, "seed_dropout", tiny.signal_at(2, number))
        assert re.fullmatch(r"translution: stopped after step 2 .*--resume.*\n", cli(*command, status=128 + number).err)
    assert cli(*command, "--resume").out == cli(*command, "--resume").out


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("trian", 2, "unknown command 'trian'"),
        ("train photos", 2, "--out"),
        ("train photos --out new --step 3", 2, "did you mean --steps"),
        ("train photos --out new --steps many", 2, "--steps.*many"),
        ("train photos --out new --steps 0", 2, "steps must be at least 1"),
        ("train photos --out new --image-size big", 2, "--image-size"),
        ("train photos --out new --canvas moving", 2, "moving.*static"),
        ("train photos --out new --steps 1 --epochs 1", 2, "both steps"),
        ("train nowhere --out new", 1, "nowhere"),
        ("train photos --out corpus.txt", 1, "corpus.txt is a file"),
        ("train photos --out classifier", 1, "classifier already holds a run"),
        ("train photos --out classifier --resume --dim 8", 1, "--dim was 16, now 8"),
        ("train photos --out new --mixer alhpa", 1, "alhpa"),
        ("train photos --out new --model gpt-a", 1, "photos"),
        ("train photos --out new --init writer", 1, "photos"),
        ("train photos --out new --init nowhere", 1, "nowhere"),
        (
            "train photos --out new --model vit-large --mixer translution --image-size 448 --patch-size 8",
            1,
            "needs .* TB",
        ),
        ("evaluate nowhere photos", 1, "nowhere"),
        ("evaluate classifier corpus.txt", 1, "corpus.txt"),
        ("evaluate classifier photos --split dev2", 1, "no split 'dev2'"),
        ("evaluate classifier photos --context 4", 1, "--context does not apply"),
        ("evaluate classifier photos --canvas dynamic", 1, "without --canvas"),
        ("predict classifier", 2, "no files"),
        ("predict classifier corpus.txt", 1, "corpus.txt"),
        ("predict classifier missing.jpg", 1, "missing.jpg"),
        ("predict writer photos", 1, "translution generate"),
        ("generate classifier --prompt a", 1, "translution predict"),
        ("generate writer --prompt a --temperature -1", 1, "temperature"),
        ("generate writer --prompt=", 1, "prompt"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_cause(command, status, cause, cli, home, monkeypatch):
    monkeypatch.chdir(home)
    shown = cli(*command.split(), status=status)
    lines = [line for line in shown.err.splitlines() if "no validation split" not in line]
    assert len(lines) == 1
    assert re.match(f"translution: error: .*{cause}", lines[0])
    assert not shown.out
    assert not (home / "new").exists()


def test_running_out_of_memory_is_one_line_but_a_fault_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr(train_command, "run", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert re.fullmatch(".*out of memory.*--accumulate.*\n", cli("train", "data", "--out", "run", status=1).err)
    monkeypatch.setattr(train_command, "run", lambda *_: torch.zeros(2) @ torch.zeros(3))
    with pytest.raises(RuntimeError):
        main(["train", "data", "--out", "run"])


def test_the_time_of_a_run_begins_before_anything_is_imported_for_it(monkeypatch):
    moments = []
    monkeypatch.setattr("translution.cli._import_plugins", lambda: moments.append(time.monotonic()))
    monkeypatch.setattr(train_command, "run", lambda options, began: moments.append(began))
    assert main(["train", "data", "--out", "run"]) == 0 and moments[1] <= moments[0]


def test_help_imports_neither_torch_nor_numpy():
    script = (
        "import sys; from translution.cli import COMMANDS, main\n"
        "assert main(['--help']) == 0 and 'tyro' not in sys.modules\n"
        "assert all(main([name, '--help']) == 0 for name in COMMANDS)\n"
        "assert not {'torch', 'numpy'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-X", "utf8", "-c", script], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert all(f"usage: translution {name}" in done.stdout for name in COMMANDS)


def test_the_module_is_a_program_that_survives_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "translution", "--version"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_every_command_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"`translution {name}" not in page] == []


@pytest.mark.skipif(not torch.set_flush_denormal(False), reason="this processor cannot flush denormals")
@pytest.mark.parametrize(("call", "left"), [("main()", 0), ("main(sys.argv[1:])", 2**18)])
def test_training_flushes_denormals_on_every_thread_of_its_own_process(call, left):
    program = f"""
import sys, torch
from translution.cli import main, train
torch.set_num_threads(2)
train.run = lambda *_: print(int((torch.full((2**18,), 1e-30) * 1e-10).view(torch.int32).count_nonzero()))
{call}
"""
    done = subprocess.run(
        [sys.executable, "-c", program, "train", "data", "--out", "run"], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == (f"{left}\n", "")
