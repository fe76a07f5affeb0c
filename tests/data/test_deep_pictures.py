"""Picture files of more than 8 bits, and whatever else a file holds that is left out."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from data.reading import batch_of
from translution.data.images.pictures import read_picture
from translution.data.pipeline import open_data

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def folders(root, image, ending="tif", **saving):
    for name in ("train/a", "train/b", "val/a"):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(3):
            image.save(root / name / f"{index}.{ending}", **saving)
    return root


def assert_is_the_ramp(inputs):
    np.testing.assert_allclose(inputs[0, 0], (RAMP - RAMP.mean()) / RAMP.std(), atol=0.02)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "ending"),
    [
        (np.float32, 600, 2000, "tif"),
        (np.float32, 1e-6, 2e-6, "tif"),
        (np.int32, -1000, -400, "tif"),
        (np.int32, 0, 255, "tif"),
        (np.uint16, 0, 4095, "tif"),
        (np.uint16, 100, 250, "png"),
    ],
)
def test_contrast_is_kept_in_training_and_prediction(tmp_path, dtype, low, high, ending):
    data = open_data(folders(tmp_path, Image.fromarray((low + RAMP * (high - low)).astype(dtype)), ending))
    assert_is_the_ramp(data.splits["train"].examples([0])[0])
    assert_is_the_ramp(batch_of(tmp_path / "train/a" / f"0.{ending}", data.kind))


def test_white_is_zero_at_16_bits(tmp_path):
    folders(tmp_path, Image.fromarray(((1 - RAMP) * 65535).astype(np.uint16)))
    black_is_zero, white_is_zero = (bytes([6, 1, 3, 0, 1, 0, 0, 0, value, 0]) for value in (1, 0))  # TIFF's tag 262
    for file in tmp_path.glob("*/*/*"):
        file.write_bytes(file.read_bytes().replace(black_is_zero, white_is_zero))
    assert_is_the_ramp(open_data(tmp_path).splits["train"].examples([0])[0])


def test_one_deep_picture_does_not_set_the_scale_of_the_others(tmp_path):
    folders(tmp_path, Image.fromarray(np.rint(RAMP * 255).astype(np.uint8)), "png")
    Image.fromarray((RAMP * 65535).astype(np.uint16)).save(tmp_path / "train/a" / "0.png")
    data = open_data(tmp_path)
    assert any("1 of 6 images" in note for note in data.notes)
    for name in ("0.png", "1.png"):
        assert_is_the_ramp(batch_of(tmp_path / "train/a" / name, data.kind))


@pytest.mark.parametrize(
    ("image", "saving", "note"),
    [
        (Image.new("L", (8, 8)), {"save_all": True, "append_images": [Image.new("L", (8, 8), 9)]}, "first frame"),
        (Image.new("RGBA", (8, 8)), {}, "Transparent parts"),
        (Image.fromarray(np.where(RAMP > 0.5, np.nan, RAMP).astype(np.float32)), {}, "NaN and infinity"),
        (Image.new("L", (8, 16)), {}, None),
    ],
)
def test_what_is_left_out_is_said(tmp_path, image, saving, note):
    notes = [note for note in open_data(folders(tmp_path, image, **saving)).notes if "repeats" not in note]
    assert [note in found for found in notes] == [True, True] * bool(note)  # one for each split


def test_colour_of_16_bits_keeps_its_lower_byte(tmp_path):
    def chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    values = np.stack([RAMP * 200, RAMP * 4095, 65535 - RAMP * 100], -1).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    for file in folders(tmp_path, Image.new("L", (1, 1)), "png").glob("*/*/*"):
        file.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    assert np.array_equal(read_picture(file, deep=True), values)
    assert_is_the_ramp(open_data(tmp_path).splits["train"].examples([0])[0])
