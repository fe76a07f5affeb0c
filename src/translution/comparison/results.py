"""results.json: all that a comparison has found so far. The table, the CSV and the page are views of it."""

import statistics
from pathlib import Path

from translution.checks import some
from translution.formats import Format
from translution.formats import Record as Record
from translution.runs.migration import migrate_comparison

FORMAT = Format("translution-comparison", 2, {"entries": list[dict]}, migrate_comparison)
RESULTS = "results.json"


def write_results(folder: Path, results: Record) -> None:
    FORMAT.write(folder / RESULTS, results, indent=1)


def read_results(path: Path) -> Record:
    return FORMAT.read(path)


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
