"""A run's data.json, with the tokenizer and the cut that lie beside it."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from translution.atomic import replacing
from translution.data.cut import Cut
from translution.data.kind import Kind
from translution.data.pipeline import Fitted
from translution.data.recognise import KINDS
from translution.data.text.tokenizers import HuggingFace, Tokenizer, open_tokenizer
from translution.formats import Format, Record
from translution.runs.migration import migrate_data
from translution.runs.positional import PositionalCut
from translution.tasks.atomistic import Atomistic
from translution.tasks.base import LabelledTask
from translution.tasks.choose import TASKS

FORMAT = Format("translution-data", 3, {"kind": str, "cut": dict}, migrate_data)
CUT_FORMAT = Format("translution-cut")
DATA, TOKENIZER, CUT = "data.json", "tokenizer.json", "cut.safetensors"

_TASKS: dict[str, Any] = {**TASKS, "atomistic": Atomistic}


def save_fitted(fitted: Fitted, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    kind, cut = fitted.kind, fitted.cut
    record = {"kind": kind.name, "cut": {"fraction": cut.fraction, "seed": cut.seed, "grain": cut.grain}}
    record["cut"] |= cut.stored() if isinstance(cut, PositionalCut) else {"keys": bool(len(cut.held))}
    for name, value in vars(kind).items():
        if isinstance(value, HuggingFace):
            with replacing(folder / TOKENIZER) as file:
                file.write_bytes(value.definition)
            record["end"] = value.end
        record[name] = _plain(value)
    if len(cut.held):
        with replacing(folder / CUT) as file:
            try:
                save_file({"trained": cut.trained, "held": cut.held}, file, CUT_FORMAT.header())
            except SafetensorError as error:
                raise OSError(f"could not write {folder / CUT}: {error}") from error
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
    FORMAT.write(folder / DATA, record)


def _plain(value: Any) -> Any:
    if isinstance(value, Tokenizer):
        return value.name
    named = {"name": type(value).__name__.lower()} if isinstance(value, LabelledTask) else {}
    return named | vars(value) if is_dataclass(value) else value


def load_kind(folder: str | Path) -> Any:
    """A run's preprocessing, which is all that predicting needs."""
    return _kind(_read(Path(folder)), Path(folder))


def load_fitted(folder: str | Path) -> Fitted:
    record, path = _read(Path(folder)), Path(folder, CUT)
    kind, stored = _kind(record, Path(folder)), record["cut"]
    try:
        if "digest" in stored:
            return Fitted(kind, PositionalCut(**stored, kind=kind))
        keys = {}
        if stored.pop("keys"):
            with safe_open(path, framework="np") as file:
                CUT_FORMAT.version_of(path, file.metadata())
                keys = {name: file.get_tensor(name) for name in ("trained", "held")}
        return Fitted(kind, Cut(**stored, **keys))
    except (SafetensorError, FileNotFoundError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is missing or damaged, so what the run trained on is not known: {error}") from error


def _read(folder: Path) -> Record:
    if not (folder / DATA).is_file():
        raise FileNotFoundError(f"{folder} is not a run of `translution train`: it has no {DATA}")
    return FORMAT.read(folder / DATA)


def _kind(record: Record, folder: Path) -> Kind:
    def decoded(wanted: type, value: Any) -> Any:
        if wanted is not Tokenizer:
            return msgspec.convert(value, _TASKS[value["name"]])
        if value == "bytes" or value.startswith("ids:"):
            return open_tokenizer(value)
        if (tokenizer := HuggingFace((folder / TOKENIZER).read_bytes(), folder / TOKENIZER)).name != value:
            raise ValueError(f"{folder / TOKENIZER} is not the tokenizer that the run was trained with")
        tokenizer.end = record.get("end", next(iter(tokenizer.ends), None))  # earlier releases took the first
        if tokenizer.end not in (None, *tokenizer.ends):
            raise ValueError(f"{tokenizer.end!r} is no end token")
        return tokenizer

    try:
        kind = {kind.name: kind for kind in KINDS}[record["kind"]]
        for name in record.keys() - {"kind", "cut", "end", *(field.name for field in fields(kind))}:
            raise KeyError(name)
        return msgspec.convert(record, kind, dec_hook=decoded)
    except (KeyError, AttributeError) as error:
        raise ValueError(f"cannot read {folder / DATA}: {error} is not known") from error
    except ValueError as error:
        raise ValueError(f"cannot read {folder / DATA}: {error}") from error
