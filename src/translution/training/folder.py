"""The run folder: run.json, the log, and who may write there."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from translution.atomic import replacing

FORMAT = "translution-run"
VERSION = 1
RUN = "run.json"
LOG = "log.jsonl"
CHECKPOINT = "checkpoint.safetensors"
TENSORBOARD = "tensorboard"

# run.json is removed first, so that a half-removed run is never taken for one that can be resumed.
_FILES = (RUN, CHECKPOINT, "config.json", "model.safetensors", "data.json", "tokenizer.json", LOG)
STAGING = ".writing"


def existing_files(folder: Path) -> list[str]:
    """The files in `folder` that a run would write."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected a folder for the run")
    return [name for name in _FILES if (folder / name).exists()]


def clear(folder: Path) -> None:
    """Removes a run's own files, and no others."""
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)
    for events in (folder / TENSORBOARD).glob("events.out.tfevents.*"):
        events.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second training out of `folder`. The system frees the lock if this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise BlockingIOError(f"another process is training in {folder}; stop it, or choose another --out") from error
    try:
        yield
    finally:
        lock.release()


def check_version(path: Path, header: Any, expected: str) -> None:
    if not isinstance(header, dict) or header.get("format") != expected:
        raise ValueError(f"{path} is not from a translution run: expected the format {expected!r}")
    if str(header.get("version")) != str(VERSION):
        raise ValueError(
            f"{path} has format version {header.get('version')}, but this release reads version {VERSION}; "
            "if a newer release wrote it, upgrade translution"
        )


def write_run(folder: Path, record: dict[str, Any]) -> None:
    with replacing(folder / RUN, STAGING) as path:
        path.write_text(json.dumps({"format": FORMAT, "version": VERSION, **record}, indent=2) + "\n", encoding="utf-8")


def read_run(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The run's options, its data's fingerprint, its model's config and, once it has finished, its `result`."""
    path = Path(folder).expanduser() / RUN
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a training run: it has no {RUN}")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
    check_version(path, record, FORMAT)
    for key in ("options", "data", "model"):
        if not isinstance(record.get(key), dict):
            raise ValueError(f"{path} is damaged: expected an object under {key!r}")
    return record


def check_same(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Raises, naming each difference, unless the run in `folder` has the options, data and model in `now`."""
    for part in ("options", "data", "model"):
        if changes := differences(part, saved[part], now[part]):
            raise ValueError(
                f"cannot resume {folder} with changed {part}: {changes}. "
                f"Repeat the first command, or carry the weights into a new run with --init {folder}"
            )


def differences(part: str, saved: dict[str, Any], now: dict[str, Any]) -> str:
    """What has changed among the "options", the "data" or the "model"; empty if nothing has."""
    changed = [key for key in {**saved, **now} if saved.get(key) != now.get(key)]
    return "; ".join(f"{_label(part, key)} was {_show(saved.get(key))}, now {_show(now.get(key))}" for key in changed)


def _label(part: str, key: str) -> str:
    return {"options": f"--{key.replace('_', '-')}", "data": f"the {key} data"}.get(part, key)


def _show(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(size, int) for size in value):
        return "x".join(map(str, value))
    return "unset" if value is None else str(value)


def read_log(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The records of a run's log, in order. A last line that a kill cut short is left out."""
    path = Path(folder).expanduser() / LOG
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a training run: it has no {LOG}")
    return [record for record, _ in _records(path)]


def rewind_log(folder: Path, step: int) -> None:
    """Drops the records that a run resumed after `step` steps will write again."""
    path = folder / LOG
    path.touch()
    keep = 0
    for record, end in _records(path):
        if (record["step"], record["split"] != "train") > (step, False):
            break
        keep = end
    os.truncate(path, keep)


def _records(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each record, and the offset at which its line ends."""
    end = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            end += len(line)
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if not line.endswith(b"\n"):
                return
            if not isinstance(record, dict) or not isinstance(record.get("step"), int) or "split" not in record:
                raise ValueError(f'{path}, line {number}: expected a JSON object with "step" and "split"')
            yield record, end
