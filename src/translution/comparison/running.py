"""A comparison from start to end: its entries, their costs, their runs, and the files that report them."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from translution.atomic import replacing
from translution.bench.measure import machine
from translution.checks import one_of
from translution.comparison.matching import count_parameters, forget_compiled, measure_cost, with_parameters
from translution.comparison.options import CompareOptions
from translution.comparison.page import page
from translution.comparison.results import RESULTS, Record, read_results, starting_run, write_results
from translution.comparison.study import Entry, read_study, study_entries, with_defaults
from translution.comparison.table import as_csv
from translution.comparison.trials import RUNS, run_trials
from translution.data.pipeline import Data, Fitted
from translution.display import printable
from translution.layers.registry import POINT_MIXERS, describe_mixers, for_points, mixers_for, resolve
from translution.layers.spec import MixerSpec, parse_mixers
from translution.runs import folder
from translution.runs.data import DATA, load_fitted
from translution.runs.positional import as_released
from translution.training.options import TrainOptions
from translution.training.setup import RunSetup, make_setup, open_for, precision_of
from translution.training.world import World, choose_device

CSV, PAGE = "results.csv", "index.html"
DEFAULT_MIXERS = ("depthwise", "attention:position=rope")


def compare(data: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Trains each mixer alike on `data`, leaves the runs and reports in `out`, and returns what results.json holds.

    The keywords are the flags of `translution compare`, such as `mixers=["attention", "alpha"]` or `steps=500`. A mixer
    that fails raises nothing: its entry holds the "error".

    Raises:
        ValueError: before any training, for a bad option, study or file.
        FileExistsError: if `out` holds a comparison, without `resume` or `overwrite`.

    Example:
        Path("rhyme.txt").write_text("the rain in Spain stays mainly in the plain " * 200)
        results = compare("rhyme.txt", "runs/one", mixers=["depthwise"], dim=12, depth=1, steps=2, seeds=1)
    """
    given = CompareOptions().overridden(options)
    return run_comparison(data, out, with_defaults(given).overridden(options))


def run_comparison(data: str | os.PathLike[str], out: str | os.PathLike[str], options: CompareOptions) -> Record:
    """`compare`, for options that already hold their study's and preset's values."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("compare runs in one process; start it without torchrun, and choose a card with --device")
    out = Path(out).expanduser()
    _refuse_taken(out, options)
    comparison = _Comparison(data, out, options)
    with folder.locked(out):
        _refuse_taken(out, options)
        comparison.run()
    return comparison.results


class _Comparison:
    def __init__(self, source: str | os.PathLike[str], out: Path, options: CompareOptions) -> None:
        self.source, self.out, self.options = source, out, options
        self.world = World(choose_device(options.execution.device))
        resumed = options.execution.resume and (out / RESULTS).exists()
        self._stored = read_results(out / RESULTS) if resumed else {"entries": []}
        self._opened: dict[Any, Data] = {}
        self._setups: dict[str, RunSetup] = {}
        self.entries = _entries(options, lambda: self._data(options))
        asked = options.design.mixers if options.design.study else ()
        if unknown := [name for name in asked if name not in self.entries]:
            raise ValueError(f"{options.design.study} has no entry {unknown[0]!r}; it has {', '.join(self.entries)}")
        data = self._data(next(entry for name, entry in self.entries.items() if not asked or name in asked).options)
        self.entries = {name: self._with_precision(entry, data) for name, entry in self.entries.items()}
        self.chosen = [entry for entry in self.entries.values() if not asked or entry.name in asked]
        task, recipe = data.kind.task, self.chosen[0].options.recipe
        metric = one_of(f"--metric for {task.name}", recipe.metric or task.metric_names[0], task.metric_names)
        if any(entry.options.recipe.patience for entry in self.chosen):
            raise ValueError("--patience would give the mixers unequal steps, so compare does not take it")
        if any(entry.options.recipe.time for entry in self.chosen):
            raise ValueError("compare does not take --time; give the first mixer's --steps, and --match time")
        self.results: Record = {
            "title": read_study(options.design.study)["title"] if options.design.study else "",
            "data": os.fspath(source),
            "sizes": {name: split.size() for name, split in data.splits.items()},
            "classes": list(getattr(task, "classes", ())),
            **{key: self._stored[key] for key in ("release",) if key in self._stored},
            "metric": metric,
            "split": "test" if "test" in data.splits else "val",
            "machine": machine(self.world.device),
            "entries": [],
        }

    def run(self) -> None:
        records = self._claim()
        # Every cost is measured before any training, so that the turns are close in time. What an earlier attempt did
        # not get through comes last, in case it is what ended the process.
        order = sorted(self.chosen, key=lambda entry: records[entry.name]["status"] == "running")
        late = [entry for entry in order if records[entry.name]["status"] == "running"]
        for group in (order[: len(order) - len(late)], late):
            for entry in group:
                with self._attempt(records[entry.name], then="waiting"):
                    self._measure(entry, records)
            for entry in group:
                if (record := records[entry.name])["status"] != "failed":
                    with self._attempt(record, then="done"):
                        setup, design, last = self._setup(entry), entry.options.design, "release" in self._stored
                        for _ in run_trials(record, setup, design, self.out, self.world, self._teller(entry), last):
                            self._save()

    def _with_precision(self, entry: Entry, data: Data) -> Entry:
        """A comparison that is resumed keeps the precision that was chosen for it, also for the mixers that join."""
        earlier = sorted(self._stored["entries"], key=lambda record: record["name"] != entry.name)
        if entry.options.recipe.precision == "auto" and earlier:
            precision = earlier[0]["options"].get("precision", "float32")
        else:
            precision = precision_of(entry.options.training(), data.kind)
        return replace(entry, options=entry.options.updated(precision=precision))

    def _claim(self) -> dict[str, Record]:
        """The record of each entry, checked against any that the folder holds."""
        stored = read_results(self.out / RESULTS)["entries"] if (self.out / RESULTS).exists() else []
        if self.options.execution.overwrite:
            for run in self.out.glob(f"{RUNS}/*/lr*-steps*-seed*"):
                folder.clear(run)
            stored = []
        earlier = {record["name"]: record for record in stored}
        records = {name: self._new_record(entry) for name, entry in self.entries.items()}
        for name in records.keys() & earlier.keys():
            for part in ("options", "data"):
                if changes := folder.differences(
                    part, earlier[name] | {part: records[name][part] | earlier[name][part]}, records[name]
                ):
                    raise ValueError(f"cannot resume {name} in {self.out} with changed {part}: {changes}")
        # A study gives the order. Without one, new mixers join those that were there.
        records = records | earlier if self.options.design.study else earlier | records | earlier
        self.results["entries"] = list(records.values())
        return records

    def _new_record(self, entry: Entry) -> Record:
        design = entry.options.design
        terms = {"rates": design.rates, "search_share": design.search_share, "match": design.match}
        options = entry.options.training().hyperparameters() | terms | {"against": entry.against}
        return {
            "name": entry.name,
            "options": json.loads(json.dumps(options)),
            "data": self._data(entry.options).fingerprint,
            "status": "waiting",
            "error": None,
            "search": [],
            "runs": [],
        }

    def _data(self, options: CompareOptions) -> Data:
        key = options.inputs, options.architecture.model, options.architecture.patch_size, options.architecture.pool
        if key not in self._opened:
            init = options.architecture.init
            training = options.training().updated(init=init and starting_run(init))
            learning = options.architecture.model is not None  # or else the model is the paper's
            self._opened[key] = open_for(self.source, training, self._begun(training), learning=learning)
            for note in self._opened[key].notes if len(self._opened) == 1 else ():
                self._say(note)
        return self._opened[key]

    def _begun(self, options: TrainOptions) -> Fitted | None:
        """What a resumed comparison settled of the data under these options."""
        keys = [*vars(options.inputs), "model", "patch_size", "pool"]
        now = {"options": {key: json.loads(json.dumps(options.hyperparameters()[key])) for key in keys}}
        for entry in self._stored["entries"]:
            then = entry | {
                "options": now["options"] | {key: entry["options"][key] for key in keys & entry["options"].keys()}
            }
            for run in entry["runs"] if not folder.differences("options", then, now) else ():
                if (self.out / run["folder"] / DATA).exists():
                    return load_fitted(self.out / run["folder"])
        if "release" not in self._stored:
            return None
        context = next((entry["options"]["context"] for entry in self._stored["entries"]), None)
        return as_released(open_for(self.source, options), self._stored["release"], options.inputs.context or context)

    def _setup(self, entry: Entry) -> RunSetup:
        if entry.name not in self._setups:
            options = entry.options.training()
            if options.architecture.init is not None:
                options = options.updated(init=starting_run(options.architecture.init, entry.name))
            setup = make_setup(self._data(entry.options), options)
            if entry.against is not None and entry.options.design.match == "parameters":
                setup = with_parameters(setup, count_parameters(self._setup(self.entries[entry.against])))
            self._setups[entry.name] = setup
        return self._setups[entry.name]

    def _measure(self, entry: Entry, records: dict[str, Record]) -> None:
        if "steps" in (record := records[entry.name]):
            return
        setup, rival = self._setup(entry), None
        if entry.against is not None and entry.options.design.match == "time":
            rival = self._setup(self.entries[entry.against])
        self._teller(entry)("measuring a step")
        forget_compiled(setup)
        cost, config = measure_cost(setup, rival, self.world), setup.config
        record |= {"mixer": describe_mixers(config.mixers), "dim": config.dim, "mlp_dim": config.mlp_dim}
        record |= {"depth": config.depth, "parameters": count_parameters(setup), "batch_size": setup.batch_size, **cost}
        record["steps"] = setup.steps if rival is None else max(1, round(rival.steps / cost["pace"]))
        record["epochs"] = record["steps"] * setup.batch_size / setup.data.splits["train"].epoch

    @contextmanager
    def _attempt(self, record: Record, *, then: str) -> Iterator[None]:
        """Whatever goes wrong inside is this entry's failure alone."""
        record |= {"status": "running", "error": None}
        self._save()
        try:
            yield
            record["status"] = then
        except KeyboardInterrupt:
            record["status"] = "waiting"
            self._save()
            raise
        except Exception as error:
            if os.environ.get("TRANSLUTION_DEBUG") == "1":
                raise
            record |= {"status": "failed", "error": str(error).partition("\n")[0] or type(error).__name__}
            self._say(f"{record['name']} failed: {record['error']}")
        self._save()

    def _save(self) -> None:
        write_results(self.out, self.results)
        for name, text in ((CSV, as_csv(self.results)), (PAGE, page(self.results))):
            with replacing(self.out / name) as file:
                file.write_bytes(text.encode(errors="backslashreplace"))

    def _teller(self, entry: Entry) -> Callable[[str], None]:
        place = f"[{self.chosen.index(entry) + 1}/{len(self.chosen)}]"
        return lambda text: self._say(f"{place} {entry.name}: {text}")

    def _say(self, line: str) -> None:
        if not self.options.execution.quiet:
            print(printable(line), file=sys.stderr)


def _entries(options: CompareOptions, data: Callable[[], Data]) -> dict[str, Entry]:
    """The entries by name, each with the one that it is matched to. A mistake in any is raised before all training."""
    design = options.design
    if design.study is not None:
        entries = study_entries(options)
    elif options.architecture.mixer is not None:
        raise ValueError("name what to compare with --mixers, as in --mixers attention alpha, or give a --study")
    else:
        family = data().kind.family if "all" in design.mixers or not design.mixers else None
        every = list(POINT_MIXERS) if family == "points" else mixers_for(causal=family in ("gpt", "seq2seq"))
        asked = design.mixers or (every if family == "points" else DEFAULT_MIXERS)
        names = [name for given in asked for name in (every if given == "all" else [given])]
        entries = [Entry(name, options.updated(mixer=name)) for name in dict.fromkeys(names)]
    by_name: dict[str, Entry] = {}
    for entry in entries:
        for spec in parse_mixers(entry.options.architecture.mixer or "alpha"):
            _check(spec)
        if entry.name in by_name:
            raise ValueError(f"{design.study} has two entries called {entry.name!r}; give one a name of its own")
        if entry.against is not None and entry.against not in by_name:
            raise ValueError(f"{entry.name!r} is matched against {entry.against!r}, which is not an earlier entry")
        matched = by_name and entry.options.design.match != "steps"
        by_name[entry.name] = replace(entry, against=(entry.against or entries[0].name) if matched else None)
    return by_name


def _check(spec: MixerSpec) -> None:
    """Raises unless a model of grids or one of points could take this mixer. The data is not open yet."""
    with suppress(ValueError):
        resolve(for_points(spec))
        return
    resolve(spec)


def _refuse_taken(out: Path, options: CompareOptions) -> None:
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out} is a file; expected a folder for the comparison")
    init = options.architecture.init
    if init is not None and Path(init).expanduser().resolve() == out.resolve():
        raise ValueError(f"--init and --out are both {out}; a new comparison needs a folder of its own")
    if (out / RESULTS).exists():
        if not (options.execution.resume or options.execution.overwrite):
            raise FileExistsError(f"{out} holds a comparison; add --resume to carry on, or --overwrite to replace it")
    elif (held := [name for name in (CSV, PAGE) if (out / name).exists()]) and not options.execution.overwrite:
        raise FileExistsError(f"{out} holds {held[0]} but no comparison; choose another --out, or add --overwrite")
