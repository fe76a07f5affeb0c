import gzip

import numpy as np
import pytest
from PIL import Image

from stand_ins import idx_bytes


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TRANSLUTION_CACHE", str(folder))
    return folder


@pytest.fixture
def refused():
    """Checks that a call raises an error that the command line prints, as one line with all the given words."""

    def check(call, *words):
        with pytest.raises((ValueError, OSError)) as caught:
            call()
        message = str(caught.value)
        assert "\n" not in message
        assert all(str(word) in message for word in words), message

    return check


@pytest.fixture
def write_images():
    """Writes images of noise under the given relative names."""

    def write(root, *names, size=(8, 8)):
        random = np.random.default_rng(0)
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)).save(root / name)
        return root

    return write


@pytest.fixture
def write_idx():
    """Writes a pair of IDX files, and returns the images and the labels."""

    def write(folder, prefix="train", count=20, packed=False):
        images = np.random.default_rng(count).integers(1, 256, (count, 4, 6), np.uint8)
        labels = (np.arange(count) % 2).astype(np.uint8)
        folder.mkdir(exist_ok=True)
        for role, array in (("images", images), ("labels", labels)):
            content = idx_bytes(array)
            name = f"{prefix}-{role}-idx{array.ndim}-ubyte" + (".gz" if packed else "")
            (folder / name).write_bytes(gzip.compress(content) if packed else content)
        return images, labels

    return write
