"""From a path to splits: `open_data` for a new run, `reopen_data` for a trained one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from translution.data.corpus import read_bins, read_texts
from translution.data.description import (
    Cut,
    Description,
    ImageDescription,
    LabelledDescription,
    MaskedDescription,
    PointDescription,
    TextDescription,
)
from translution.data.files import SPLIT_WORDS, UNSPLIT, VERSION, Reading, ending
from translution.data.folders import read_folders
from translution.data.idx import read_idx_files
from translution.data.images import ImageSplit, describe_images
from translution.data.labelled import TableSplit
from translution.data.npz import read_npz
from translution.data.options import POINT_LAYOUTS, SEQUENCE_LAYOUTS, Canvas, DataOptions, TableOptions
from translution.data.points import PointSplit, describe_points
from translution.data.recognise import Format, recognise
from translution.data.sequences import SequenceSplit, describe_sequences
from translution.data.split import LabelledSplit
from translution.data.tables import TABLE_ENDINGS, read_tables
from translution.data.text import TextSplit
from translution.data.tokenizers import GPT2, Tokenizer, character_tokenizer, open_tokenizer
from translution.data.xyz import Keys, read_xyz
from translution.tasks.base import LabelledTask
from translution.tasks.choose import is_unlabelled, suggested_task

Split = TextSplit | LabelledSplit

_DEFAULTS = DataOptions()
_OTHER_DATA = "is not the data that the run's validation split was cut from"
_ONLY_FOR = {
    **dict.fromkeys(("canvas", "center_crop"), ("images",)),
    **dict.fromkeys(("image_size", "channels"), ("images", "sequences")),
    **dict.fromkeys(("cutoff", "symmetry", "axes"), ("points",)),
    "layout": ("images", "sequences", "points"),
    **dict.fromkeys(("tokenizer", "context"), ("text", "masked", "labelled")),
}
HOLDS = {kind: kind for kind in ("images", "sequences", "points", "text")} | {
    "masked": "text",
    "labelled": "labelled texts",
}
_SPLITS: dict[str, Any] = {"images": ImageSplit, "sequences": SequenceSplit, "points": PointSplit}


@dataclass(frozen=True)
class Data:
    path: Path
    description: Description
    splits: dict[str, Split]
    notes: list[str]  # for the user: what was held out, skipped or ignored

    def split(self, name: str | None = None) -> Split:
        """A split by any of its usual names. The default is the validation split, or else the only one."""
        key = "val" if name is None else SPLIT_WORDS.get(name.lower(), name)
        if key in self.splits:
            return self.splits[key]
        if UNSPLIT in self.splits or (key == "val" and len(self.splits) == 1):
            return next(iter(self.splits.values()))
        raise ValueError(f"{self.path} has no split {name!r}; it has {', '.join(self.splits)}")

    def described(self, description: Description) -> "Data":
        """Gives the splits another description of the same kind and task."""
        for split in self.splits.values():
            split.description = description  # type: ignore[assignment]
        return replace(self, description=description)

    @property
    def fingerprint(self) -> dict[str, str]:
        """Each split's size and a hash of its contents, which moving or copying the files does not change."""
        return {name: f"{split.size()}, {split.digest()}" for name, split in self.splits.items()}


def open_data(
    path: str | Path,
    options: DataOptions = _DEFAULTS,
    *,
    kind: str | None = None,
    version: int = VERSION,
    pool: str | None = None,
) -> Data:
    """Opens data to train on, with "train" and "val" among its splits.

    `kind` demands "images" for whatever a ViT reads, "points", "text", or "masked" for whatever an encoder reads.
    `pool` is that of a model of points, on which the references depend.
    """
    reading, tabular = Reading(version, options.skip_bad), options.table() != TableOptions()
    wanted = "text" if options.task == "language" else "labelled" if tabular and kind != "text" else kind
    form, path = recognise(path, wanted if version > 1 else kind, version)
    if form == "text" and path.is_file() and wanted != "text" and (tabular or options.task):
        form = "table"  # as a spreadsheet saves tab-separated text
    description: Description
    if form in ("text", "bin"):
        kind = _checked_kind(path, "text", kind, options, form)
        if ending(path) in TABLE_ENDINGS:
            reading.notes.append(f"Reading {path} as plain text, separators and labels included.")
        common = _text_fields(form, path, options, reading)
        description = (MaskedDescription if kind == "masked" else TextDescription)(**common)
        splits = _text_splits(form, path, description, reading)
    else:
        asked = "classification" if version == 1 else None if options.task == "language" else options.task
        found, parts, task = _labelled(form, path, options.table(), options.layout, reading, None, asked)
        _checked_kind(path, found, "labelled" if kind == "masked" else kind, options, form)
        train = parts[_training_name(path, list(parts))]
        if found == "labelled":
            common = _text_fields(form, path, options, reading)
            description = LabelledDescription(task=task, table=options.table(), **common)
        elif found == "points":
            description = describe_points(train, task, options, pool)
        elif found == "sequences":
            description = describe_sequences(parts, train, task, options)
        else:
            description = describe_images(train, task, options, reading)
        splits = _labelled_splits(parts, description, reading)
    uncut = splits.pop(_training_name(path, list(splits)))
    cut = Cut(fraction=options.val_fraction, seed=options.split_seed, digest="" if "val" in splits else uncut.digest())
    return _with_validation(path, replace(description, cut=cut), {"train": uncut, **splits}, reading.notes)


def reopen_data(
    path: str | Path, description: Description, *, canvas: Canvas | None = None, skip_bad: bool = False
) -> Data:
    """Opens any data with a run's task, preprocessing and tokenizer. The run's own data gets the run's cut."""
    if canvas is not None:
        if not isinstance(description, ImageDescription) or description.canvas is None:
            raise ValueError(f"cannot use a {canvas} canvas: the run was trained without --canvas")
        description = replace(description, canvas=canvas)
    description = replace(description, skip_bad=skip_bad or description.skip_bad)
    reading, table = Reading(description.version, description.skip_bad), getattr(description, "table", TableOptions())
    tabular = table != TableOptions() and description.kind != "points"
    wanted = "labelled" if tabular else "text" if description.kind == "masked" else description.kind
    form, path = recognise(path, wanted, description.version)
    if form == "text" and path.is_file() and wanted == "labelled":
        form = "table"
    notes, plain = reading.notes, form in ("text", "bin")
    if plain or isinstance(description, TextDescription):
        _require_kind(
            path, "text" if plain else {"table": "labelled", "xyz": "points"}.get(form, "images"), description.kind
        )
    if isinstance(description, TextDescription):
        splits = _text_splits(form, path, description, reading)
    else:
        layout = getattr(description, "layout", None)
        keys = Keys(description.keys, description.forces) if isinstance(description, PointDescription) else None
        if keys is not None and bool(keys.labels) != (form == "xyz"):
            raise ValueError(f"{path} is of another format than the run's {'XYZ files' if keys.labels else 'arrays'}")
        found, parts, _ = _labelled(form, path, table, layout, reading, description.task, None, keys)
        _require_kind(path, found, description.kind)
        splits = _labelled_splits(parts, description, reading)
    if UNSPLIT in splits and splits[UNSPLIT].digest() == description.cut.digest:
        splits = {"train": splits[UNSPLIT]}
    if "train" in splits:
        if "val" not in splits and splits["train"].digest() != description.cut.digest:
            notes.append(f"{path} {_OTHER_DATA}, so the run may have trained on what is held out here.")
        return _with_validation(path, description, splits, notes)
    if UNSPLIT in splits:
        notes.append(f"{path} has no splits and {_OTHER_DATA}: using all {splits[UNSPLIT].size()}.")
    return Data(path, description, splits, notes)


def _require_kind(path: Path, found: str, wanted: str) -> None:
    if HOLDS[wanted] != HOLDS[found]:
        raise ValueError(f"{path} was taken for {HOLDS[found]}, but the model reads {HOLDS[wanted]}")


def _checked_kind(path: Path, found: str, wanted: str | None, options: DataOptions, form: Format) -> str:
    """The kind of the data, if the model reads it and every option that was given applies to it."""
    kind = found if wanted is None or (wanted, found) == ("images", "sequences") else wanted
    _require_kind(path, found, kind)
    applies = {name: kind in kinds for name, kinds in _ONLY_FOR.items()} | dict.fromkeys(
        vars(TableOptions()), form == "table"
    )
    applies |= {"label_column": True, "layout": False, "axes": False} if form == "xyz" else {}
    for name, fits in applies.items():
        if not fits and getattr(options, name) != getattr(_DEFAULTS, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {path}, which holds {HOLDS[kind]}")
    if options.task is not None and (options.task == "language") != (found == "text"):
        advice = "; labelled texts go in a CSV or JSONL file, and train an encoder" * (found == "text")
        raise ValueError(f"--task {options.task} does not apply to {path}, which was taken for {HOLDS[kind]}{advice}")
    return kind


def _training_name(path: Path, names: list[str]) -> str:
    if UNSPLIT not in names and "train" not in names:
        raise ValueError(f"{path} has no training split, only {', '.join(names)}")
    return UNSPLIT if UNSPLIT in names else "train"


def _labelled(
    form: Format,
    path: Path,
    table: TableOptions,
    layout: str | None,
    reading: Reading,
    task: LabelledTask | None,
    asked: str | None,
    keys: Keys | None = None,
) -> tuple[str, dict[str, Any], LabelledTask]:
    """The kind of the inputs, each split's table of texts or source, and the task: `task`, or else a new one."""
    if form == "table":
        tables, task = read_tables(path, table, reading, task, asked)
        if not any(part.pictures for part in tables.values()):
            return "labelled", tables, task
        return "images", {name: part.picture_files(reading) for name, part in tables.items()}, task
    sources: dict[str, Any]
    if form == "xyz":
        sources = read_xyz(path, table.label_column, reading, keys)
    elif form == "folders":
        sources = read_folders(path, reading, classes=task.outputs if task else (), told=asked is not None)
        asked = asked or "classification"
    else:
        sources = read_idx_files(path, layout) if form == "idx" else read_npz(path, layout, reading.notes)
    if task is None:
        labels = sources[_training_name(path, list(sources))].labels
        task = suggested_task(labels, asked).of(labels, reading.notes)
    if "test" in sources and len(sources) > 1 and is_unlabelled(sources["test"].labels, task):
        reading.notes.append(f"Ignored {sources.pop('test').labels.name}, which has no labels.")
    if form == "xyz" or (layout in POINT_LAYOUTS and form != "folders"):
        return "points", sources, task
    return "sequences" if layout in SEQUENCE_LAYOUTS and form != "folders" else "images", sources, task


def _labelled_splits(parts: dict[str, Any], description: Description, reading: Reading) -> dict[str, Split]:
    if isinstance(description, LabelledDescription):
        return {name: TableSplit(table, description, reading.notes) for name, table in parts.items()}
    splits = {name: _SPLITS[description.kind](source, description) for name, source in parts.items()}
    for split in splits.values():
        split.check()
    return {**splits}


def _text_splits(form: Format, path: Path, description: TextDescription, reading: Reading) -> dict[str, Split]:
    tokenizer = description.tokenizer
    spans = read_bins(path, tokenizer, reading.notes) if form == "bin" else read_texts(path, tokenizer, reading)
    return {name: TextSplit(parts, description) for name, parts in spans.items()}


def _text_fields(form: Format, path: Path, options: DataOptions, reading: Reading) -> dict[str, Any]:
    tokenizer = _tokenizer(form, path, options.tokenizer, reading.notes)
    return {
        "version": reading.version,
        "tokenizer": tokenizer,
        "context": options.context,
        "skip_bad": options.skip_bad,
    }


def _tokenizer(form: Format, path: Path, name: str | None, notes: list[str]) -> Tokenizer:
    if name is not None or form != "bin":
        return open_tokenizer(name or "bytes")
    folder = path if path.is_dir() else path.parent
    if (file := folder / "tokenizer.json").is_file():
        tokenizer, origin = open_tokenizer(str(file)), str(file)
    elif (file := folder / "meta.pkl").is_file():
        tokenizer, origin = character_tokenizer(file), f"the characters in {file}"
    else:
        tokenizer, origin = open_tokenizer(GPT2), "GPT-2's tokenizer"
    notes.append(f"Reading the ids in {path} with {origin}; --tokenizer names another.")
    return tokenizer


def _with_validation(path: Path, description: Description, splits: dict[str, Split], notes: list[str]) -> Data:
    if "val" not in splits:
        uncut = splits["train"]
        train, val = uncut.cut(description.cut)
        splits = {**splits, "train": train, "val": val}
        notes.append(
            f"{path} has no validation split: held out {val.size()} of its {uncut.size()}, "
            f"with seed {description.cut.seed}."
        )
    ordered = dict(sorted(splits.items(), key=lambda item: item[0] == "test"))
    return Data(path, description, ordered, notes).described(description)
