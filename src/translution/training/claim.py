"""Whether a run may start, or go on, in a folder."""

import shutil
from pathlib import Path
from typing import Any

from translution.data.description import Description, save_description
from translution.data.files import VERSION
from translution.models.config import config_from_dict
from translution.models.storage import WEIGHTS
from translution.training import folder
from translution.training.options import Execution, TrainOptions


def refuse_taken(out: Path, options: TrainOptions) -> None:
    execution, init = options.execution, options.architecture.init
    if init is not None and Path(init).expanduser().resolve() in (out.resolve(), out.resolve() / folder.BEST):
        raise ValueError(f"--init and --out are both {out}; a new run needs a folder of its own")
    held = folder.existing_files(out)
    if folder.RUN in held and not (execution.resume or execution.overwrite):
        raise FileExistsError(f"{out} already holds a run; add --resume to carry on, or --overwrite to replace it")
    if held and folder.RUN not in held and not execution.overwrite:
        raise FileExistsError(
            f"{out} holds {', '.join(held)} but no run to resume; choose another --out, or add --overwrite"
        )


def data_version(out: Path, execution: Execution) -> int:
    """The rules by which to read the data: a resumed run keeps those that it began under."""
    if not (execution.resume and (out / folder.RUN).exists()):
        return VERSION
    if (version := folder.read_run(out).get("data_version", 1)) not in range(1, VERSION + 1):
        raise ValueError(f"{out} reads its data by version {version} of the rules; upgrade translution")
    return version


def earlier_result(out: Path, record: dict[str, Any], execution: Execution) -> dict[str, Any] | None:
    """When resuming, checks that the run in `out` is this one, and returns its result if it has finished."""
    if not (execution.resume and (out / folder.RUN).exists()):
        return None
    saved = folder.read_run(out)
    # An option that was added since the run began counts as having had its default.
    options = TrainOptions().hyperparameters() | saved["options"]
    model = config_from_dict(saved["model"]).to_dict()
    folder.check_same(out, saved | {"options": options, "model": model}, record)
    going_on = saved.get("result") or saved.get("finishing") or (out / folder.CHECKPOINT).exists()
    if not going_on and (out / WEIGHTS).exists():
        raise FileNotFoundError(
            f"cannot resume {out}: it has weights, but its {folder.CHECKPOINT} is gone. Carry them into a new run with "
            f"--init {out}, or start again with --overwrite"
        )
    return saved.get("result")


def claim(out: Path, work: Path, options: TrainOptions, record: dict[str, Any], description: Description) -> None:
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
    save_description(description, work)
