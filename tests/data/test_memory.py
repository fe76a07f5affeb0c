"""Peak memory must not follow the size of the data. Run with -s to see the figures."""

import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from PIL import Image

PROGRAM = """
import sys, time
from translution.data.batches import TrainBatches
from translution.data.pipeline import open_data
from translution.data.options import DataOptions

began = time.process_time()
data = open_data(sys.argv[1], DataOptions(tokenizer=sys.argv[2] or None, layout=sys.argv[3] if sys.argv[3:] else None))
for batch in TrainBatches(data.split("train"), batch_size=64, seed=0).stream(0, 50):
    pass
print(time.process_time() - began)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
LINE = "the quick brown fox jumps over the lazy dog, again and again too\n"  # 65 bytes


def numbered(count, shape, dtype):
    values = np.ones((count, *shape), dtype)
    values[:, 0, :2] = np.stack(np.divmod(np.arange(count), 256), 1)
    return values


def text(folder, scale):
    (folder / "a.txt").write_text("".join(f"{n:07}{LINE[7:]}" for n in range(300_000 * scale)))
    return folder / "a.txt", ""


def tokenised_text(folder, scale):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([LINE] * 2, 300, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "a.txt").write_text(LINE * 20_000 * scale)
    return folder / "a.txt", folder


def token_file(folder, scale):
    np.tile(np.arange(50_000, dtype="<u2"), 200 * scale).tofile(folder / "train.bin")
    return folder, "ids:50000"


def arrays(folder, scale):
    np.savez_compressed(folder / "a.npz", x=numbered(5000 * scale, (64, 64), np.uint8), y=np.arange(5000 * scale) % 2)
    return folder, ""


def images(folder, scale):
    for name in "ab":
        (folder / name).mkdir()
        for index, pixels in enumerate(
            np.random.default_rng(ord(name)).integers(0, 256, (1000 * scale, 16, 16, 3), np.uint8)
        ):
            Image.fromarray(pixels).save(folder / name / f"{index}.jpg")
    return folder, ""


def sequences(folder, scale):
    np.savez(folder / "a.npz", x=numbered(1000 * scale, (500, 10), np.float32), y=np.arange(1000 * scale) % 2)
    return folder, "", "NTC"


def image_table(folder, scale):
    images(folder, scale)
    rows = (f"{name}/{index}.jpg,{name}\n" for name in "ab" for index in range(1000 * scale))
    (folder / "labels.csv").write_text("file,label\n" + "".join(rows))
    return folder / "labels.csv", ""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("write", [text, tokenised_text, token_file, arrays, images, sequences, image_table])
def test_peak_memory_is_flat_when_the_data_grows_tenfold(tmp_path, write):
    peaks = []
    for scale in (1, 10):
        (folder := tmp_path / str(scale)).mkdir()
        seconds, peak = subprocess.check_output([sys.executable, "-c", PROGRAM, *write(folder, scale)]).split()
        peaks.append(int(peak) / 1024)
        print(f"\n{write.__name__} × {scale}: {peaks[-1]:.0f} MiB, {float(seconds):.2f} CPU seconds", end="")
    assert peaks[1] < peaks[0] + 10
