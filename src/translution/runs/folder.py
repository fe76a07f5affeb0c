"""The run folder: run.json, the log, and who may write there."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from translution.atomic import replacing
from translution.formats import Format, Record
from translution.runs.migration import migrate_run

FORMAT = Format("translution-run", 2, dict.fromkeys(("options", "data", "model"), dict), migrate_run)
RUN = "run.json"
LOG = "log.jsonl"
CHECKPOINT = "checkpoint.safetensors"
TENSORBOARD = "tensorboard"
BEST, BEST_RECORD, LAST = "best", "best.json", "last"

# run.json is removed first, so that a half-removed run is never taken for one that can be resumed.
_MODEL = ("config.json", "model.safetensors", "data.json", "tokenizer.json", "cut.safetensors")
_COPIES = tuple(f"{own}/{name}" for own in (BEST, LAST) for name in _MODEL)
_FILES = (RUN, CHECKPOINT, *_MODEL, LOG, f"{BEST}/{BEST_RECORD}", *_COPIES)
_EVENTS = f"{TENSORBOARD}/events.out.tfevents.*"
STAGING = ".writing"
# A run that replaces another begins in NEXT. Its later names record how far the exchange has come.
NEXT, _SAVED, _MOVING = ".next", ".next-saved", ".next-moving"


def existing_files(folder: Path) -> list[str]:
    """The files in `folder` that a run would write."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected a folder for the run")
    return [name for name in _FILES if (folder / name).exists()]


def clear(folder: Path) -> None:
    """Removes a run's own files, and no others."""
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)
    for events in folder.glob(_EVENTS):
        events.unlink()
    for own in (BEST, LAST):
        with suppress(OSError):
            (folder / own).rmdir()


def replace_with_next(folder: Path) -> None:
    """Puts the run in `folder / NEXT`, which has saved its weights, in the place of the one in `folder`."""
    os.rename(folder / NEXT, folder / _SAVED)
    finish_replacing(folder)


def is_half_replaced(folder: Path) -> bool:
    return (folder / _SAVED).is_dir() or (folder / _MOVING).is_dir()


def finish_replacing(folder: Path) -> None:
    """May be killed at any point, and called again."""
    if (folder / _SAVED).is_dir():
        clear(folder)
        os.rename(folder / _SAVED, folder / _MOVING)
    new = folder / _MOVING
    for path in [*new.glob(_EVENTS), *(new / name for name in reversed(_FILES) if (new / name).exists())]:
        (target := folder / path.relative_to(new)).parent.mkdir(exist_ok=True)
        os.replace(path, target)
    shutil.rmtree(new, ignore_errors=True)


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


def write_run(folder: Path, record: Record) -> None:
    FORMAT.write(folder / RUN, record, staging=STAGING)


def read_run(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The run's options, its data's fingerprint, its model's config and, once it has finished, its `result`."""
    path = Path(folder).expanduser() / RUN
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a training run: it has no {RUN}")
    return FORMAT.read(path)


def read_latest(folder: Path) -> Record | None:
    """The run.json of any run in `folder`, also while that is halfway through replacing another."""
    return next((read_run(folder / own) for own in (_SAVED, _MOVING, "") if (folder / own / RUN).is_file()), None)


def check_same(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Raises, naming each difference, unless the run in `folder` has the options, data and model in `now`."""
    for part in ("options", "data", "model"):
        if changes := differences(part, saved, now):
            raise ValueError(
                f"cannot resume {folder} with changed {part}: {changes}. "
                f"Repeat the first command; once it has finished, a larger --time or --steps trains on. Or carry the "
                f"weights into a new run with --init {folder}"
            )


def differences(part: str, saved: dict[str, Any], now: dict[str, Any]) -> str:
    """What has changed among the "options", the "data" or the "model"; empty if nothing has."""
    unset = saved.get("unset", {}) if part == "options" else {}  # what leaving an option out meant at the time
    saved, now = (
        {key: unset.get(key) if value is None else value for key, value in own[part].items()} for own in (saved, now)
    )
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
    records = []
    for number, _, record in _lines(path):
        if record is None:
            raise ValueError(f'{path}, line {number}: expected a JSON object with "step" and "split"')
        records.append(record)
    return records


def rewind_log(folder: Path, step: int) -> list[int]:
    """Drops the records that a run resumed after `step` steps will write again. Returns the damaged lines, gone too."""
    path, damaged = folder / LOG, []
    if path.exists():
        with replacing(path, STAGING) as new, new.open("wb") as file:
            for number, line, record in _lines(path):
                if record is None:
                    damaged.append(number)
                elif (record["step"], record["split"] != "train") <= (step, False):
                    file.write(line)
    return damaged


def _lines(path: Path) -> Iterator[tuple[int, bytes, dict[str, Any] | None]]:
    """Each whole line with its number, and its record unless it is damaged."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip() and line.endswith(b"\n"):
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                sound = isinstance(record, dict) and isinstance(record.get("step"), int) and "split" in record
                yield number, line, record if sound else None
