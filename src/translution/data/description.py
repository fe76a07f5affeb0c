"""All that a run must remember of its data, and the data.json that stores it."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from translution.atomic import replacing
from translution.data.options import MAX_EXAMPLE_VALUES, Canvas, DataOptions, TableOptions
from translution.data.tokenizers import Bytes, HuggingFace, Ids, Tokenizer

FORMAT = "translution-data"
VERSION = 1
DESCRIPTION_FILE = "data.json"
TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True, kw_only=True)
class Cut:
    """How to hold out a validation split from data that has none."""

    fraction: float = 0.1
    seed: int = 0
    digest: str = ""  # of the data that the run cut, or empty if it came with a validation split

    def __post_init__(self) -> None:
        DataOptions(val_fraction=self.fraction, split_seed=self.seed)


@dataclass(frozen=True, kw_only=True)
class ImageDescription:
    """Images or volumes. A model's input is `(value / white - mean) / std`, with `white` = 255 for 8-bit pixels."""

    kind: ClassVar[str] = "images"

    classes: tuple[str, ...]
    image_size: tuple[int, ...]  # the model's input
    object_size: tuple[int, ...]  # what an image is resized to: smaller than `image_size` only on a canvas
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    white: float = 255.0
    canvas: Canvas | None = None
    center_crop: float = 1.0
    layout: str | None = None
    skip_bad: bool = False
    cut: Cut = Cut()

    def __post_init__(self) -> None:
        DataOptions(image_size=self.image_size, canvas=self.canvas, center_crop=self.center_crop, layout=self.layout)
        if math.prod(self.image_size) * self.channels > MAX_EXAMPLE_VALUES:
            raise ValueError(
                f"image_size {self.image_size} is past the limit of {MAX_EXAMPLE_VALUES:,} values an image"
            )
        if not all(0 < inner <= outer for inner, outer in zip(self.object_size, self.image_size, strict=True)):
            raise ValueError(f"images of size {self.object_size} do not fit a canvas of image_size {self.image_size}")
        if not len(self.mean) == len(self.std) == self.channels or min(self.white, *self.std) <= 0:
            raise ValueError(f"expected a mean and a positive std for each of {self.channels} channels")

    def model_options(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "channels": self.channels, "classes": len(self.classes)}

    def to_dict(self) -> dict[str, Any]:
        fields = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        return {"kind": self.kind, **fields}


@dataclass(frozen=True, kw_only=True)
class TextDescription:
    kind: ClassVar[str] = "text"

    tokenizer: Tokenizer
    context: int
    skip_bad: bool = False
    cut: Cut = Cut()

    def __post_init__(self) -> None:
        DataOptions(context=self.context)

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab}

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self), "tokenizer": self.tokenizer.name, "cut": asdict(self.cut)}


@dataclass(frozen=True, kw_only=True)
class MaskedDescription(TextDescription):
    """Plain text for an encoder, which fills in masked spans. The mask's id follows the tokenizer's last."""

    kind: ClassVar[str] = "masked"

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab + 1, "classes": None}


@dataclass(frozen=True, kw_only=True)
class LabelledDescription(TextDescription):
    """Texts for an encoder to classify. It keeps a row for the mask, so that pre-trained weights fit."""

    kind: ClassVar[str] = "labelled"

    classes: tuple[str, ...]
    table: TableOptions

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab + 1, "classes": len(self.classes)}

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"classes": list(self.classes), "table": asdict(self.table)}


Description = ImageDescription | TextDescription

_TEXT_KINDS = {kind.kind: kind for kind in (TextDescription, MaskedDescription, LabelledDescription)}


def save_description(description: Description, folder: str | Path) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    if isinstance(description, TextDescription) and isinstance(description.tokenizer, HuggingFace):
        with replacing(Path(folder, TOKENIZER_FILE)) as file:
            file.write_bytes(description.tokenizer.definition)
    stored = {"format": FORMAT, "version": VERSION, **description.to_dict()}
    with replacing(Path(folder, DESCRIPTION_FILE)) as file:
        file.write_bytes(json.dumps(stored, indent=2).encode() + b"\n")


def load_description(folder: str | Path) -> Description:
    path = Path(folder, DESCRIPTION_FILE)
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a run of `translution train`: it has no {DESCRIPTION_FILE}")
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if (version := stored.pop("version")) != VERSION:
            raise ValueError(f"it has version {version} and this release reads version {VERSION}; upgrade translution")
        fields: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}
        fields["cut"] = Cut(**fields["cut"])
        kind = fields.pop("kind")
        if kind == ImageDescription.kind:
            return ImageDescription(**fields)
        if kind not in _TEXT_KINDS:
            raise ValueError(f"its kind is {kind!r}, expected one of images, {', '.join(_TEXT_KINDS)}")
        if kind == LabelledDescription.kind:
            fields["table"] = TableOptions(**fields["table"])
        fields["tokenizer"] = _stored_tokenizer(str(fields["tokenizer"]), Path(folder, TOKENIZER_FILE))
        return _TEXT_KINDS[kind](**fields)
    except KeyError as error:
        raise ValueError(f"cannot read {path}: it lacks the field {error}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _stored_tokenizer(name: str, path: Path) -> Tokenizer:
    if name == Bytes.name:
        return Bytes()
    if name.startswith("ids:"):
        return Ids(name)
    tokenizer = HuggingFace(path.read_bytes(), path)
    if tokenizer.name != name:
        raise ValueError(f"{path} is not the tokenizer that the run was trained with")
    return tokenizer
