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
    TextDescription,
)
from translution.data.files import SPLIT_WORDS, UNSPLIT
from translution.data.folders import read_folders
from translution.data.idx import read_idx_files
from translution.data.images import ImageSplit, describe_images
from translution.data.labelled import LabelledSplit, Table, classes_of, read_tables
from translution.data.npz import read_npz
from translution.data.options import Canvas, DataOptions, TableOptions
from translution.data.recognise import Format, recognise
from translution.data.sources import Source
from translution.data.text import TextSplit
from translution.data.tokenizers import GPT2, Tokenizer, character_tokenizer, open_tokenizer

Split = ImageSplit | TextSplit | LabelledSplit

_DEFAULTS = DataOptions()
_OTHER_DATA = "is not the data that the run's validation split was cut from"
_ONLY_FOR = {
    **dict.fromkeys(("image_size", "channels", "canvas", "center_crop", "layout"), ("images",)),
    **dict.fromkeys(("tokenizer", "context"), ("text", "masked", "labelled")),
    **dict.fromkeys(vars(TableOptions()), ("labelled",)),
}
HOLDS = {"images": "images", "text": "text", "masked": "text", "labelled": "labelled texts"}  # by kind, for messages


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

    @property
    def fingerprint(self) -> dict[str, str]:
        """Each split's size and a hash of its contents, which moving or copying the files does not change."""
        return {name: f"{split.size()}, {split.digest()}" for name, split in self.splits.items()}


def open_data(path: str | Path, options: DataOptions = _DEFAULTS, *, kind: str | None = None) -> Data:
    """Opens data to train on, with "train" and "val" among its splits.

    `kind` demands "images", "text", or "masked" for whichever an encoder reads: plain text, or labelled texts.
    """
    form, path = recognise(path, kind)
    if form == "text" and path.is_file() and kind in (None, "masked") and options.table() != TableOptions():
        form = "table"  # as a spreadsheet saves tab-separated text
    kind = _kind_of(form, path, "labelled" if (form, kind) == ("table", "masked") else kind)
    for name, kinds in _ONLY_FOR.items():
        if kind not in kinds and getattr(options, name) != getattr(_DEFAULTS, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {path}, which holds {HOLDS[kind]}")
    notes: list[str] = []
    description: Description
    if kind == "images":
        sources = _sources(form, path, options.layout, options.skip_bad, notes)
        description = describe_images(sources[_training_name(path, list(sources))], options)
        splits = _image_splits(sources, description)
    else:
        tokenizer = _tokenizer(form, path, options.tokenizer, notes)
        common: dict[str, Any] = {"tokenizer": tokenizer, "context": options.context, "skip_bad": options.skip_bad}
        if kind == "labelled":
            tables = read_tables(path, options.table(), (), options.skip_bad, notes)
            classes = classes_of(tables[_training_name(path, list(tables))], notes)
            description = LabelledDescription(classes=classes, table=options.table(), **common)
            splits = _labelled_splits(tables, description, notes)
        else:
            description = (MaskedDescription if kind == "masked" else TextDescription)(**common)
            splits = _text_splits(form, path, description, notes)
    train = splits.pop(_training_name(path, list(splits)))
    cut = Cut(fraction=options.val_fraction, seed=options.split_seed, digest="" if "val" in splits else train.digest())
    return _with_validation(path, replace(description, cut=cut), {"train": train, **splits}, notes)


def reopen_data(
    path: str | Path, description: Description, *, canvas: Canvas | None = None, skip_bad: bool = False
) -> Data:
    """Opens any data with a run's classes, preprocessing and tokenizer. The run's own data gets the run's cut."""
    if canvas is not None:
        if not isinstance(description, ImageDescription) or description.canvas is None:
            raise ValueError(f"cannot use a {canvas} canvas: the run was trained without --canvas")
        description = replace(description, canvas=canvas)
    description = replace(description, skip_bad=skip_bad or description.skip_bad)
    form, path = recognise(path, "text" if description.kind == "masked" else description.kind)
    if form == "text" and path.is_file() and description.kind == "labelled":
        form = "table"
    _kind_of(form, path, description.kind)
    notes: list[str] = []
    if isinstance(description, ImageDescription):
        splits = _image_splits(_sources(form, path, description.layout, description.skip_bad, notes), description)
    elif isinstance(description, LabelledDescription):
        tables = read_tables(path, description.table, description.classes, description.skip_bad, notes)
        splits = _labelled_splits(tables, description, notes)
    else:
        splits = _text_splits(form, path, description, notes)
    if UNSPLIT in splits and splits[UNSPLIT].digest() == description.cut.digest:
        splits = {"train": splits[UNSPLIT]}
    if "train" in splits:
        if "val" not in splits and splits["train"].digest() != description.cut.digest:
            notes.append(f"{path} {_OTHER_DATA}, so the run may have trained on what is held out here.")
        return _with_validation(path, description, splits, notes)
    if UNSPLIT in splits:
        notes.append(f"{path} has no splits and {_OTHER_DATA}: using all {splits[UNSPLIT].size()}.")
    return Data(path, description, splits, notes)


def _kind_of(form: Format, path: Path, wanted: str | None) -> str:
    found = {"text": "text", "bin": "text", "table": "labelled"}.get(form, "images")
    if wanted is not None and HOLDS[wanted] != HOLDS[found]:
        raise ValueError(f"{path} was taken for {HOLDS[found]}, but the model reads {HOLDS[wanted]}")
    return wanted or found


def _training_name(path: Path, names: list[str]) -> str:
    if UNSPLIT not in names and "train" not in names:
        raise ValueError(f"{path} has no training split, only {', '.join(names)}")
    return UNSPLIT if UNSPLIT in names else "train"


def _sources(form: Format, path: Path, layout: str | None, skip_bad: bool, notes: list[str]) -> dict[str, Source]:
    if form == "folders":
        return read_folders(path, skip_bad, notes)
    return read_idx_files(path, layout) if form == "idx" else read_npz(path, layout, notes)


def _image_splits(sources: dict[str, Source], description: ImageDescription) -> dict[str, Split]:
    splits = {name: ImageSplit(source, description) for name, source in sources.items()}
    for split in splits.values():
        split.check()
    return {**splits}


def _text_splits(form: Format, path: Path, description: TextDescription, notes: list[str]) -> dict[str, Split]:
    tokenizer = description.tokenizer
    spans = (
        read_bins(path, tokenizer, notes) if form == "bin" else read_texts(path, tokenizer, description.skip_bad, notes)
    )
    return {name: TextSplit(parts, description) for name, parts in spans.items()}


def _labelled_splits(tables: dict[str, Table], description: LabelledDescription, notes: list[str]) -> dict[str, Split]:
    return {name: LabelledSplit.of(table, description, notes) for name, table in tables.items()}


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
    for split in splits.values():
        split.description = description  # type: ignore[assignment]  # of the same kind, now with its cut
    return Data(path, description, dict(sorted(splits.items(), key=lambda item: item[0] == "test")), notes)
