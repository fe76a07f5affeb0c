"""One entry's runs: the search for a learning rate, and then each seed."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from translution.comparison.matching import forget_compiled
from translution.comparison.options import Design
from translution.comparison.results import Record
from translution.data.kind import Split
from translution.data.options import DataOptions
from translution.models.storage import load
from translution.report.curves import averaged, series
from translution.runs.folder import LAST, read_log, read_run
from translution.tasks.metrics import badness, brief
from translution.training.loop import fit
from translution.training.scoring import score
from translution.training.setup import RunSetup, micro_batch_size
from translution.training.world import World

RUNS = "runs"
CURVE_POINTS = 40


def run_trials(
    record: Record, setup: RunSetup, design: Design, out: Path, world: World, say: Callable[[str], None], last: bool
) -> Iterator[None]:
    """Fills in `record`'s "search", "rate" and "runs", and yields whenever it has changed. Finished runs are kept.

    With `last`, runs are scored on their last weights, as the others were in a comparison of an earlier release.
    """
    recipe = setup.options.recipe

    def train(rate: float, seed: int, steps: int) -> tuple[str, Record]:
        folder = f"{RUNS}/{_slug(record['name'])}/lr{rate}-steps{steps}-seed{seed}"
        say(f"learning rate {rate:g}, seed {seed}, {steps:,} steps")
        forget_compiled(setup)
        options = setup.options.updated(lr=rate, seed=seed, steps=steps, epochs=None, resume=True, overwrite=False)
        if options.execution.eval_every is None:
            options = options.updated(eval_every=_validation_interval(setup, steps))
        metrics = brief(fit(replace(setup.data, notes=[]), out / folder, options))
        final = [row for row in read_log(out / folder) if row["split"] == "val"][-1] if last else metrics
        return folder, {name: final.get(name) for name in metrics}

    rates, steps = design.rates or (recipe.lr,), record["steps"]
    for rate in rates[len(record["search"]) :] if len(rates) > 1 else ():
        try:
            metrics = train(rate, recipe.seed, max(1, round(design.search_share * steps)))[1]
        except FloatingPointError:
            metrics = None
        record["search"].append({"rate": rate, "val": metrics})
        yield
    tried = [trial for trial in record["search"] if trial["val"] is not None]
    if len(rates) > 1 and not tried:
        raise FloatingPointError("the loss stopped being finite at every learning rate; try lower --rates")
    ranked = sorted(tried, key=lambda trial: (badness(trial["val"], setup.metric), trial["val"]["loss"]))
    record["rate"] = ranked[0]["rate"] if ranked else rates[0]

    for seed in range(recipe.seed + len(record["runs"]), recipe.seed + design.seeds):
        folder, metrics = train(record["rate"], seed, steps)
        times = {name: read_run(out / folder).get(name) for name in ("seconds", "cpu_seconds")}
        log = read_log(out / folder)
        progress = [[row["step"], round(row["seconds"], 2), row[setup.metric]] for row in log if row["split"] == "val"]
        thinned = progress[:: -1 - len(progress) // CURVE_POINTS][::-1]
        run: dict[str, Any] = {"seed": seed, "folder": folder, **times, "val": metrics, "progress": thinned}
        weights = out / folder / LAST
        scores = _final_scores(weights if last and weights.is_dir() else out / folder, setup, world)
        for name in {"val", *scores} if "baseline" not in metrics else ():
            if (trivial := setup.data.splits[name].baseline()) is not None:
                (run | scores)[name]["baseline"] = trivial
        record["runs"].append(run | scores)
        record["curves"] = record.get("curves") or _curves(log)
        yield


def _validation_interval(setup: RunSetup, steps: int) -> int:
    """Ten validations a run, to time its progress, unless they would add more than about a sixth to its cost."""
    examples = min(len(setup.data.splits["val"]), setup.options.execution.eval_examples or math.inf)
    return min(setup.eval_every, max(math.ceil(steps / 10), math.ceil(2 * examples / setup.batch_size)))


def _slug(name: str) -> str:
    """A folder's name on any system. The hash keeps apart names that differ only in what is dropped."""
    if re.fullmatch(r"[a-z][a-z0-9-]{0,60}", name):
        return name
    words = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60]
    return f"{words}_{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:8]}"


def _final_scores(run: Path, setup: RunSetup, world: World) -> Record:
    """The scores on the test split, if there is one. A model that saw only centred images also gets moved ones."""
    data, splits = setup.data, {}
    if "test" in data.splits:
        splits["test"] = data.splits["test"]
    if setup.options.inputs.canvas == "static":
        moved = data.kind.adjusted(DataOptions(canvas="dynamic"))
        splits["moved"] = splits.get("test", data.splits["val"]).prepared(moved, [])
    model = load(run, device=world.device, backend=setup.options.execution.backend)

    def scored(split: Split) -> Record:
        return score(model, split, world, batch_size=micro_batch_size(setup, world))

    return {name: brief(scored(split)) for name, split in splits.items()}


def _curves(log: list[Record]) -> dict[str, Any]:
    """The losses of a run, as (step, loss) pairs."""
    curves = {split: averaged(*series(log, split, "loss"), CURVE_POINTS) for split in ("train", "val")}
    return {name: [[round(x), round(float(y), 4)] for x, y in zip(*xy, strict=True)] for name, xy in curves.items()}
