"""The cache of unpacked arrays and tokens: never trusted, bounded, and filled once."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from translution.data.cache import cached
from translution.data.pipeline import open_data

OTHER_PROCESS = """
import os, sys
from translution.data.cache import cached
cached(sys.argv[1], lambda file: (file.write(bytes(1000)), file.flush(), sys.argv[2] and os._exit(0)))
"""


def fill_elsewhere(key, killed=False):
    subprocess.run([sys.executable, "-c", OTHER_PROCESS, key, "yes" * killed], check=True)


def entries(cache):
    return sorted(folder.name for folder in cache.glob("v2/*/") if folder.is_dir())


@pytest.mark.parametrize("damage", [lambda held: held[: len(held) // 4], lambda held: bytes(len(held))])
@pytest.mark.parametrize("name", ["a.txt", "a.npz"])
def test_a_damaged_entry_is_rebuilt(tmp_path, cache, name, damage):
    (tmp_path / "a.txt").write_text("all work and no play " * 200)
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(1280).reshape(20, 8, 8), y=np.arange(20) % 2)
    before = open_data(tmp_path / name).fingerprint
    held = {file: file.read_bytes() for file in cache.glob("v2/*/*")}
    for file, contents in held.items():
        file.write_bytes(damage(contents))
    assert open_data(tmp_path / name).fingerprint == before
    assert held and held == {file: file.read_bytes() for file in cache.glob("v2/*/*")}


def test_the_least_lately_used_go_past_the_limit_unless_they_are_in_use(cache, monkeypatch):
    monkeypatch.setenv("TRANSLUTION_CACHE_GB", "2.5e-6")
    cached("held", lambda file: file.write(bytes(1000)))
    for key in ("first", "second", "first", "third"):
        fill_elsewhere(key)
    assert entries(cache) == ["first", "held", "third"]


def test_a_killed_or_failed_writer_leaves_nothing(cache, refused):
    def full(file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    fill_elsewhere("killed", killed=True)
    refused(lambda: cached("failed", full), cache, "No space left", "TRANSLUTION_CACHE")
    assert entries(cache) == ["killed"]
    cached("good", lambda file: file.write(b"whole"))
    assert entries(cache) == ["good"]


def test_one_of_many_callers_fills_an_entry():
    writes, together = [], threading.Barrier(4)

    def write(file):
        writes.append(file.write(b"once"))
        time.sleep(0.1)

    def read(_):
        together.wait()
        return cached("shared", write).read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(read, range(4))] == [b"once"] * 4
    assert len(writes) == 1
