import io
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from data.reading import batch_of
from translution.data.images.pictures import read_picture
from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data


def names(prefix, classes, count=2):
    return [f"{prefix}{name}/{index}.png" for name in classes for index in range(count)]


def targets(split):
    return split.examples(range(len(split)))[1].tolist()


def test_a_missing_class_keeps_the_ids_and_an_unknown_one_is_named(tmp_path, write_images, refused):
    write_images(tmp_path, *names("train/", "abc"), *names("val/", "ac"))
    data = open_data(tmp_path)
    assert targets(data.split("val")) == [0, 0, 2, 2]
    assert data.notes == []
    assert targets(reopen_data(tmp_path / "val", data).split()) == [0, 0, 2, 2]
    write_images(tmp_path, "val/zebra/0.png")
    refused(lambda: open_data(tmp_path), "zebra", tmp_path / "val")


def test_hidden_files_and_folders_do_not_count(tmp_path, write_images):
    hidden = [".ipynb_checkpoints/0.png", "__MACOSX/a/0.png", "a/._a.jpg", "a/.ipynb_checkpoints/0.png"]
    write_images(tmp_path, *hidden, "a/B.JPG", "b/0.png", "b/1.png")
    (tmp_path / "a" / "Thumbs.db").touch()
    data = open_data(tmp_path)
    assert data.kind.task.classes == ("a", "b")
    assert sorted(targets(data.split("train")) + targets(data.split("val"))) == [0, 1, 1]
    assert len(data.notes) == 1


def test_names_sizes_and_depths_as_people_have_them(tmp_path, write_images):
    root = tmp_path / "unpacked" / "My Photos"
    write_images(root, "cafe\u0301 noir/a b.JPEG", "猫/day 1/写真.PNG", size=(30, 50))
    write_images(root, "猫/x.webp", "train/1.bmp", "train/2.tif", size=(70, 33))
    (root / "猫" / "loop").symlink_to(root / "猫")
    (root / "猫" / "phone.heic").touch()
    (root / "empty").mkdir()
    data = open_data(tmp_path / "unpacked")
    assert data.kind.task.classes == ("caf\u00e9 noir", "train", "猫")
    assert data.split("train").examples([0])[0].shape[1:] == (3, 48, 48)
    assert len(data.split("train")) + len(data.split("val")) == 5
    assert "phone.heic" in data.notes[0]
    assert "empty" in data.notes[1]


@pytest.mark.parametrize("train, val", [("train", "val"), ("Training Set", "Validation"), ("seg_train", "seg_valid")])
def test_split_folders(tmp_path, write_images, train, val):
    write_images(tmp_path, *names(f"{train}/", "ab", 3), *names(f"{val}/", "ab"), "test/unlabelled.png")
    data = open_data(tmp_path)
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 6, "val": 4}
    assert "unlabelled.png" in data.notes[0]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["1.png", "2.png"], "class folders"),
        (["train/1.png", "val/1.png"], "class folders"),
        (["a/1.png", "a/2.png"], "only the class 'a'"),
        (["a/1.png", "b/1.png"], "too few"),
        (["val/a/1.png", "test/a/1.png"], "no training split"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], "two folders"),
        ([], "no files"),
    ],
)
def test_wrong_layouts_are_named(tmp_path, write_images, refused, files, cause):
    refused(lambda: open_data(write_images(tmp_path, *files)), tmp_path, cause)


@pytest.mark.parametrize(("masks", "name"), [("masks", "{}.png"), ("Annotations", "{}_mask.png")])
def test_masks_are_not_classes_but_classes_may_share_names(tmp_path, write_images, refused, masks, name):
    write_images(tmp_path, *(file for n in range(4) for file in (f"images/{n}.jpg", f"{masks}/{name.format(n)}")))
    refused(
        lambda: open_data(tmp_path, model={"family": "vit"}), masks, "only a pyramid segments", "--task classification"
    )
    assert len(open_data(tmp_path, DataOptions(task="classification")).kind.task.classes) == 2
    (tmp_path / "images").rename(tmp_path / "cat")
    (tmp_path / masks).rename(tmp_path / "dog")
    assert open_data(tmp_path).kind.task.classes == ("cat", "dog")


def test_a_class_named_train_with_a_folder_for_each_year(tmp_path, write_images):
    years = ("bus/2020", "car/2020", "train/2020", "train/2021")
    write_images(tmp_path, *(f"{folder}/{n}.png" for folder in years for n in range(2)))
    assert open_data(tmp_path).kind.task.classes == ("bus", "car", "train")


def test_colour_modes_give_what_a_viewer_shows(tmp_path):
    orange, palette = (255, 128, 0), Image.new("P", (8, 8), 1)
    palette.putpalette([0, 0, 0, *orange])
    clear = palette.copy()
    clear.info["transparency"] = 1
    cases = {
        "0.png": (Image.new("L", (8, 8), 70), (70, 70, 70)),
        "1.png": (palette, orange),
        "2.png": (Image.new("RGBA", (8, 8), (255, 0, 0, 128)), (255, 127, 127)),
        "3.jpg": (Image.new("CMYK", (8, 8), (0, 127, 255, 0)), orange),
        "4.png": (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), (100, 100, 100)),
        "5.png": (Image.new("1", (8, 8), 1), (255, 255, 255)),
        "6.png": (Image.new("LA", (8, 8), (0, 0)), (255, 255, 255)),
        "7.gif": (clear, (255, 255, 255)),
        "8.tif": (Image.new("F", (8, 8), 0.2), (51, 51, 51)),
    }
    for split in ("train", "val"):
        for name, (image, _) in cases.items():
            (tmp_path / split / name).mkdir(parents=True)
            image.save(tmp_path / split / name / name)
    data = open_data(tmp_path)
    inputs = data.split("train").examples(range(len(cases)))[0].mean((2, 3))
    shown = (inputs * torch.tensor(data.kind.std) + torch.tensor(data.kind.mean)) * 255
    assert (shown - torch.tensor([colour for _, colour in cases.values()])).abs().max() < 2.5
    assert any("2 of 9 images" in note and "as a viewer shows them" in note for note in data.notes)


def test_exif_rotation_in_training_and_prediction(tmp_path, write_images):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    write_images(tmp_path, "train/b/0.png", "val/b/0.png", size=(32, 16))
    (tmp_path / "train" / "a").mkdir()
    Image.fromarray(np.rot90(upright)).save(photo := tmp_path / "train" / "a" / "0.jpg", exif=exif)
    data = open_data(tmp_path)
    inputs = data.split("train").examples([0])[0]
    assert np.array_equal(inputs[0, 0] > 0, upright > 0)
    assert torch.equal(batch_of(photo, data.kind), inputs)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it_even_beside_an_odd_tag(tmp_path, orientation):
    def exif(*entries):
        tags = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + tags + bytes(4)

    image, turned = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8) * 5), (274, 3, 1, bytes([orientation]))
    image.save(tmp_path / "clean.jpg", exif=exif(turned))
    image.save(tmp_path / "odd.jpg", exif=exif(turned, (282, 2, 3, b"72")))  # a resolution, as text
    image.save(tmp_path / "plain.tif", tiffinfo={274: orientation})
    for name, clean in (("odd.jpg", "clean.jpg"), ("plain.tif", "plain.tif")):
        with Image.open(io.BytesIO((tmp_path / clean).read_bytes())) as opened:
            assert np.array_equal(read_picture(tmp_path / name)[..., 0], ImageOps.exif_transpose(opened))


@pytest.mark.parametrize("options", [{}, {"image_size": 32}])
def test_the_whole_picture_is_seen_unless_a_crop_is_asked_for(tmp_path, write_images, options):
    write_images(tmp_path, *names("", "ab"), size=(240, 320))
    banded = np.zeros((240, 320), np.uint8)
    banded[:, :35] = 255
    for crop, seen in ((None, 0.11), (0.75, 0)):
        kind = open_data(tmp_path, DataOptions(channels=1, center_crop=crop, **options)).kind
        shown = batch_of(Image.fromarray(banded), kind) * kind.std[0] + kind.mean[0]
        assert shown.mean() == pytest.approx(seen, abs=0.005)
    assert kind.image_size == ((32, 32) if options else (192, 256))


@pytest.fixture
def damaged(tmp_path, write_images):
    write_images(tmp_path, *names("", "ab", 150), "a/half.jpg", size=(24, 24))
    content = (tmp_path / "a" / "half.jpg").read_bytes()
    (tmp_path / "a" / "half.jpg").write_bytes(content[: len(content) * 3 // 4])
    return tmp_path


def test_corrupt_images_are_named_before_training_or_counted(damaged, refused):
    refused(lambda: open_data(damaged), "half.jpg", "truncated", "--skip-bad")
    (damaged / "a" / "empty.png").touch()
    refused(lambda: open_data(damaged), "empty.png", "is empty")
    (damaged / "a" / "blocked.jpg").write_text("<html>")
    refused(lambda: open_data(damaged), "blocked.jpg", "not an image")
    (damaged / "a" / "absent.png").symlink_to("nowhere")
    refused(lambda: open_data(damaged), "absent.png")
    data = open_data(damaged, DataOptions(skip_bad=True))
    assert "Skipped 4" in data.notes[0]
    assert len(data.split("train")) + len(data.split("val")) == 300
    assert reopen_data(damaged, data).fingerprint == data.fingerprint


@pytest.mark.parametrize("side", [13_300, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, refused, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    refused(lambda: read_picture(path), "huge.png", "175,000,000 pixels")


def test_the_fingerprint_follows_contents_not_place(tmp_path, write_images):
    write_images(tmp_path / "here", *names("train/", "ab"), *names("val/", "ab"))
    before = open_data(tmp_path / "here").fingerprint
    there = shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert open_data(there).fingerprint == before
    shutil.copy(there / "val/a/0.png", there / "val/b/1.png")
    after = open_data(there).fingerprint
    assert after["train"] == before["train"]
    assert after["val"] != before["val"]


def test_the_wrong_kind_of_data_or_option(tmp_path, write_images, refused):
    write_images(tmp_path, *names("", "ab"))
    refused(lambda: open_data(tmp_path, model={"family": "gpt"}), tmp_path, "the model reads text")
    refused(lambda: open_data(tmp_path, DataOptions(tokenizer="bytes")), "--tokenizer")
    refused(lambda: open_data(tmp_path, DataOptions(image_size=(8, 8, 8))), "3 axes")
    refused(lambda: open_data(tmp_path, DataOptions(image_size=(10**5,))), "limit")
    refused(lambda: open_data(tmp_path).split("test"), "train, val")
    refused(lambda: open_data(tmp_path / "a" / "0.png"), "0.png", "no labels")
    refused(lambda: open_data(tmp_path / "nothing"), "nothing", "does not exist")
    (tmp_path / "all.tar.gz").touch()
    refused(lambda: open_data(tmp_path / "all.tar.gz"), "unpack")
