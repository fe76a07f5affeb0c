import gzip
import hashlib
import io
import struct
import urllib.error

import numpy as np
import pytest
import torch

from translution.data.arrays import idx
from translution.data.batches import TrainBatches
from translution.data.options import DataOptions
from translution.data.pipeline import open_data

IMAGES = "train-images-idx3-ubyte"


@pytest.mark.parametrize("packed", [False, True])
def test_reads_raw_and_gzipped_files(tmp_path, write_idx, packed):
    write_idx(tmp_path, packed=packed)
    images, labels = write_idx(tmp_path, "t10k", 6, packed)
    data = open_data(tmp_path)
    assert (len(data.split("train")) + len(data.split("val")), len(data.split("test"))) == (20, 6)
    assert "no validation split" in data.notes[0]
    inputs, targets = data.split("test").examples(range(6))
    restored = (inputs * data.kind.std[0] + data.kind.mean[0]) * 255
    assert np.array_equal(restored[:, 0].round(), images)
    assert targets.tolist() == labels.tolist()


def test_names_and_nesting_of_other_downloads(tmp_path, write_idx):
    write_idx(tmp_path / "clean")
    raw = tmp_path / "other" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for file in (tmp_path / "clean").iterdir():  # with dots, and unpacked by a browser that kept the ending
        (raw / (file.name.replace("-idx", ".idx") + ".gz")).write_bytes(file.read_bytes())
    expected = open_data(tmp_path / "clean").fingerprint
    assert open_data(tmp_path / "other").fingerprint == expected
    assert open_data(tmp_path / "clean" / IMAGES).fingerprint == expected


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:9], "truncated"),
        (lambda whole: whole[:-1], "truncated"),
        (lambda whole: whole + b"\0", "too long"),
        (lambda whole: b"<html>404</html>", "not an IDX file"),
        (lambda whole: gzip.compress(whole)[:200], "truncated"),
        (lambda whole: gzip.compress(whole[:-1]), "truncated"),
        (lambda whole: gzip.compress(whole)[:-8] + bytes(8), "damaged"),
        (lambda whole: gzip.compress(whole + bytes(10**6)), "more than"),
        (lambda whole: gzip.compress(whole[:4] + struct.pack(">3I", 2**31, 2**15, 2**15)), "limits"),
    ],
)
def test_bad_files_are_named(tmp_path, write_idx, refused, cache, damage, cause):
    write_idx(tmp_path)
    (tmp_path / IMAGES).write_bytes(damage((tmp_path / IMAGES).read_bytes()))
    refused(lambda: open_data(tmp_path), IMAGES, cause)
    assert not [file for file in cache.rglob("*") if file.suffix != ".lock" and file.parent != cache]


def test_labels_must_be_there_and_match(tmp_path, write_idx, refused):
    write_idx(tmp_path)
    write_idx(tmp_path, "t10k", 6)
    (tmp_path / "t10k-labels-idx1-ubyte").replace(tmp_path / "train-labels-idx1-ubyte")
    refused(lambda: open_data(tmp_path), "t10k-labels-idx1-ubyte")
    (tmp_path / "t10k-images-idx3-ubyte").unlink()
    refused(lambda: open_data(tmp_path), IMAGES, "20 examples but 6 labels")


def corners(inputs):
    return [tuple(image[0].nonzero()[0].tolist()) for image in inputs]


def test_static_canvas_centres_on_black(tmp_path, write_idx):
    write_idx(tmp_path)
    images, _ = write_idx(tmp_path, "t10k", 6)
    inputs, _ = open_data(tmp_path, DataOptions(canvas="static")).split("test").examples(range(6))
    expected = torch.zeros(6, 1, 12, 18)
    expected[:, 0, 4:8, 6:12] = torch.from_numpy(images) / 255
    assert torch.equal(inputs, expected)


def test_dynamic_canvas_is_fresh_in_training_and_fixed_in_evaluation(tmp_path, write_idx):
    write_idx(tmp_path)
    write_idx(tmp_path, "t10k", 6)
    data = open_data(tmp_path, DataOptions(canvas="dynamic", image_size=(7,)))
    batches = TrainBatches(data.split("train"), batch_size=18, seed=0)
    inputs = torch.cat([batches.get(step)[0] for step in range(6)])
    assert set(corners(inputs)) == {(row, column) for row in range(4) for column in range(2)}
    assert (inputs.count_nonzero((1, 2, 3)) == 24).all()
    assert len(inputs.unique(dim=0)) > 18
    static = open_data(tmp_path, DataOptions(canvas="static", image_size=(7,)))
    moved = static.split("test").prepared(static.kind.adjusted(DataOptions(canvas="dynamic")), [])
    assert torch.equal(moved.examples([4, 1])[0], data.split("test").examples(range(6))[0][[4, 1]])
    assert corners(moved.examples(range(6))[0]) == [(2, 1), (2, 1), (1, 1), (1, 1), (3, 0), (3, 1)]


def test_impossible_canvases(tmp_path, write_idx, refused):
    write_idx(tmp_path)
    refused(lambda: open_data(tmp_path, DataOptions(canvas="static", image_size=(5,))), "(4, 6)", "(5, 5)")
    refused(lambda: open_data(tmp_path).kind.adjusted(DataOptions(canvas="dynamic")), "without --canvas")


@pytest.fixture
def mirror(tmp_path, write_idx, monkeypatch):
    """Stands in for the network with a dict from name to contents, from which each download takes its file."""
    write_idx(tmp_path / "mirror", packed=True)
    write_idx(tmp_path / "mirror", "t10k", 6, packed=True)
    files = {file.name: file.read_bytes() for file in (tmp_path / "mirror").iterdir()}

    def urlopen(url, timeout):
        if (name := url.rpartition("/")[2]) not in files:
            raise urllib.error.URLError("network is unreachable")
        return io.BytesIO(files.pop(name))

    monkeypatch.setattr(idx.urllib.request, "urlopen", urlopen)
    monkeypatch.setattr(idx, "MNIST_MD5", {name: hashlib.md5(content).hexdigest() for name, content in files.items()})
    monkeypatch.chdir(tmp_path)
    return files


def test_mnist_is_downloaded_once(mirror):
    assert len(open_data("mnist").split("test")) == 6
    assert not mirror
    assert len(open_data("mnist").split("test")) == 6


def test_without_a_network_mnist_says_where_to_put_the_files(mirror, cache, refused, write_idx):
    mirror.clear()
    refused(lambda: open_data("mnist"), "unreachable", cache / "mnist", IMAGES)
    write_idx(cache / "mnist")
    write_idx(cache / "mnist", "t10k", 4)
    assert len(open_data("mnist").split("test")) == 4


def test_a_truncated_download_is_not_kept(mirror, cache, refused):
    mirror[IMAGES + ".gz"] = mirror[IMAGES + ".gz"][:100]
    refused(lambda: open_data("mnist"), IMAGES, "checksum")
    assert not (cache / "mnist" / f"{IMAGES}.gz").exists()


def test_real_mnist(shared):
    folder = shared / "data" / "mnist"
    assert {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in folder.iterdir()} == idx.MNIST_MD5
    inputs, targets = open_data(folder, DataOptions(canvas="static")).split("test").examples(range(5))
    assert inputs.shape == (5, 1, 84, 84)
    assert targets.tolist() == [7, 2, 1, 0, 4]
