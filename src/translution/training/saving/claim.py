"""Whether a run may start, or go on, in a folder."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from translution.data.pipeline import Fitted
from translution.models.config import config_from_dict
from translution.models.storage import WEIGHTS
from translution.runs import folder
from translution.runs.data import load_fitted, save_fitted
from translution.training.options import LENGTHS, Execution, TrainOptions
from translution.training.planning.rules import PAPER


def refuse_taken(out: Path, options: TrainOptions) -> None:
    execution, init = options.execution, options.architecture.init
    if init is not None and Path(init).expanduser().resolve() in [
        out.resolve() / own for own in ("", folder.BEST, folder.LAST)
    ]:
        raise ValueError(f"--init and --out are both {out}; a new run needs a folder of its own")
    held = folder.existing_files(out)
    if folder.RUN in held and not (execution.resume or execution.overwrite):
        raise FileExistsError(f"{out} already holds a run; add --resume to carry on, or --overwrite to replace it")
    if held and folder.RUN not in held and not execution.overwrite:
        raise FileExistsError(
            f"{out} holds {', '.join(held)} but no run to resume; choose another --out, or add --overwrite"
        )


def begun_with(out: Path) -> Fitted | None:
    """What a run that is resumed settled of its data. Without a whole copy of that, it is settled again."""
    for own in ("", folder.BEST, folder.LAST):
        with suppress(OSError, ValueError):
            return load_fitted(out / own)
    return None


def earlier_result(out: Path, record: dict[str, Any], execution: Execution) -> dict[str, Any] | None:
    """When resuming, checks that the run in `out` is this one, and returns its result if it has finished."""
    if not (execution.resume and (out / folder.RUN).exists()):
        return None
    saved = folder.read_run(out)
    # An option that was added since the run began counts as having had its default.
    options = {**TrainOptions().hyperparameters(), **PAPER, **saved["options"]}
    if longer := saved.get("result") and record.get("extended") != saved.get("extended"):
        options |= {name: record["options"][name] for name in LENGTHS}
    model = config_from_dict(saved["model"]).to_dict()
    record |= {"unset": saved["unset"]} if "unset" in saved else {}
    folder.check_same(out, saved | {"options": options, "model": model}, record)
    going_on = saved.get("result") or saved.get("finishing") or (out / folder.CHECKPOINT).exists()
    if not going_on and "extended" not in saved and (out / WEIGHTS).exists():
        raise FileNotFoundError(
            f"cannot resume {out}: it has weights, but its {folder.CHECKPOINT} is gone. Carry them into a new run with "
            f"--init {out}, or start again with --overwrite"
        )
    return None if longer else saved.get("result")


def claim(out: Path, work: Path, options: TrainOptions, record: dict[str, Any], fitted: Fitted) -> None:
    """Starts the run's files in `work`. Another process may have used `out` before it was locked, so it looks again."""
    refuse_taken(out, options)
    if earlier_result(out, record, options.execution):
        raise FileExistsError(f"another process has just finished the run in {out}")
    shutil.rmtree(out / folder.NEXT, ignore_errors=True)
    work.mkdir(exist_ok=True)
    if options.execution.overwrite:
        folder.clear(work)
    if not (work / folder.CHECKPOINT).exists() and not (work / WEIGHTS).exists():
        folder.write_run(work, record)
    elif "extended" in record and (ended := folder.read_run(work)).get("result"):
        # Until its first checkpoint, a run that trains on starts from the weights that it answers with.
        (work / folder.CHECKPOINT).unlink(missing_ok=True)
        folder.write_run(work, record | {name: ended.get(name) for name in ("seconds", "cpu_seconds")})
    for own in ("", folder.BEST, folder.LAST):  # each is a run of its own, and may be moved
        save_fitted(fitted, work / own)
