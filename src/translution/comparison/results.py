"""results.json: all that a comparison has found so far. The table, the CSV and the page are views of it."""

import json
import statistics
from pathlib import Path
from typing import Any

from translution.atomic import replacing
from translution.checks import some

FORMAT = "translution-comparison"
VERSION = 1
RESULTS = "results.json"

Record = dict[str, Any]


def write_results(folder: Path, results: Record) -> None:
    with replacing(folder / RESULTS) as file:
        file.write_bytes(json.dumps({"format": FORMAT, "version": VERSION, **results}, indent=1).encode() + b"\n")


def read_results(path: Path) -> Record:
    try:
        results = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(results, dict) or results.pop("format", None) != FORMAT or "entries" not in results:
        raise ValueError(f"{path} is not from `translution compare`; choose another folder")
    if (version := results.pop("version", None)) != VERSION:
        raise ValueError(f"{path} has version {version}, but this release reads version {VERSION}; upgrade translution")
    return results


def starting_run(init: str, name: str | None = None) -> str:
    """`init` itself or, if that is a comparison, the first run of its entry `name`, or of any."""
    folder = Path(init).expanduser()
    if not (folder / RESULTS).is_file():
        return init
    finished = {entry["name"]: entry["runs"][0] for entry in read_results(folder / RESULTS)["entries"] if entry["runs"]}
    if not finished or (name is not None and name not in finished):
        raise ValueError(
            f"{init} has no finished run of {name or 'any mixer'}; it has {some([*finished], 10) or 'none'}"
        )
    return str(folder / finished[name or next(iter(finished))]["folder"])


def summary(entry: Record, split: str, metric: str) -> tuple[float, float | None] | None:
    """The mean over an entry's seeds and, if it has several, their standard deviation."""
    values = [run[split][metric] for run in entry["runs"] if (run.get(split) or {}).get(metric) is not None]
    if not values:
        return None
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def training_seconds(entry: Record) -> float | None:
    return statistics.fmean(run["seconds"] for run in entry["runs"]) if entry["runs"] else None
