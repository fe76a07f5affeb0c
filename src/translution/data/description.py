"""All that a run must remember of its data, and the data.json that stores it."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, get_args

from translution.atomic import replacing
from translution.data.files import VERSION
from translution.data.options import MAX_EXAMPLE_VALUES, SEQUENCE_LAYOUTS, Canvas, DataOptions, TableOptions
from translution.data.tokenizers import Bytes, HuggingFace, Ids, Tokenizer
from translution.tasks.atomistic import Atomistic
from translution.tasks.base import LabelledTask
from translution.tasks.choose import TASKS
from translution.tasks.language import Language

FORMAT = "translution-data"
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
class _Common:
    version: int = VERSION
    skip_bad: bool = False
    cut: Cut = Cut()


@dataclass(frozen=True, kw_only=True)
class GridDescription(_Common):
    """What a ViT reads: values on a grid, with each channel standardised."""

    task: LabelledTask
    image_size: tuple[int, ...]  # the model's input
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: str | None = None

    def __post_init__(self) -> None:
        DataOptions(image_size=self.image_size, layout=self.layout)
        if math.prod(self.image_size) * self.channels > MAX_EXAMPLE_VALUES:
            raise ValueError(
                f"image_size {self.image_size} is past the limit of {MAX_EXAMPLE_VALUES:,} values an image"
            )
        if not len(self.mean) == len(self.std) == self.channels or min(self.std) <= 0:
            raise ValueError(f"expected a mean and a positive std for each of {self.channels} channels")

    def model_options(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "channels": self.channels, "classes": len(self.task.outputs)}


@dataclass(frozen=True, kw_only=True)
class ImageDescription(GridDescription):
    """Images or volumes. A model's input is `(value / white - mean) / std`, with `white` = 255 for 8-bit pixels."""

    kind: ClassVar[str] = "images"

    object_size: tuple[int, ...]  # what an image is resized to: smaller than `image_size` only on a canvas
    white: float = 255.0
    deep: bool = False  # whether picture files of more than 8 bits keep their values
    canvas: Canvas | None = None
    center_crop: float = 1.0
    table: TableOptions = field(default_factory=TableOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        DataOptions(canvas=self.canvas, center_crop=self.center_crop)
        if not all(0 < inner <= outer for inner, outer in zip(self.object_size, self.image_size, strict=True)):
            raise ValueError(f"images of size {self.object_size} do not fit a canvas of image_size {self.image_size}")
        if self.white <= 0:
            raise ValueError(f"expected a positive white, got {self.white}")


@dataclass(frozen=True, kw_only=True)
class SequenceDescription(GridDescription):
    """Sequences of vectors, padded with NaN to the one length in `image_size`."""

    kind: ClassVar[str] = "sequences"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.image_size) != 1 or self.layout not in SEQUENCE_LAYOUTS:
            raise ValueError(
                f"sequences have one length and a layout such as NTC, got {self.image_size}, {self.layout}"
            )


@dataclass(frozen=True, kw_only=True)
class PointDescription(_Common):
    """Atoms, which have `elements`, or clouds, whose channels after the position have a `mean` and a `std`."""

    kind: ClassVar[str] = "points"

    task: LabelledTask
    cutoff: float
    symmetry: Any
    axes: int = 3
    pool: str
    elements: tuple[int, ...] = ()  # atomic numbers, ascending
    references: tuple[tuple[float, ...], ...] = ()  # for each element, its part of each target
    keys: tuple[str, ...] = ()  # the labels' names in the comment lines
    forces: str | None = None  # the name of their column
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    layout: str | None = None
    table: TableOptions = field(default_factory=TableOptions)

    def __post_init__(self) -> None:
        DataOptions(cutoff=self.cutoff, symmetry=self.symmetry, axes=self.axes, layout=self.layout)
        object.__setattr__(self, "references", tuple(map(tuple, self.references)))
        if self.references and [*map(len, self.references)] != [len(self.task.outputs)] * len(self.elements):
            raise ValueError("expected a reference for each element and target")
        if [*self.elements] != sorted({*self.elements}) or len(self.mean) != len(self.std):
            raise ValueError("expected elements in ascending order, and a std for each mean")

    def model_options(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in ("cutoff", "symmetry", "axes", "pool")}
        return shared | {"channels": len(self.elements) or len(self.mean) + 1, "classes": len(self.task.outputs)}


@dataclass(frozen=True, kw_only=True)
class TokenDescription(_Common):
    """What a GPT or an encoder reads."""

    tokenizer: Tokenizer
    context: int

    def __post_init__(self) -> None:
        DataOptions(context=self.context)


@dataclass(frozen=True, kw_only=True)
class TextDescription(TokenDescription):
    kind: ClassVar[str] = "text"

    @property
    def task(self) -> Language:
        return Language("masked " * (self.kind == "masked") + self.tokenizer.unit)

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab}


@dataclass(frozen=True, kw_only=True)
class MaskedDescription(TextDescription):
    """Plain text for an encoder, which fills in masked spans. The mask's id follows the tokenizer's last."""

    kind: ClassVar[str] = "masked"

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab + 1, "classes": None}


@dataclass(frozen=True, kw_only=True)
class LabelledDescription(TokenDescription):
    """Labelled texts for an encoder. It keeps a row for the mask, so that pre-trained weights fit."""

    kind: ClassVar[str] = "labelled"

    task: LabelledTask
    table: TableOptions

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab + 1, "classes": len(self.task.outputs)}


Description = ImageDescription | SequenceDescription | PointDescription | TextDescription | LabelledDescription

_KINDS: dict[str, Any] = {kind.kind: kind for kind in (*get_args(Description), MaskedDescription)}


def save_description(description: Description, folder: str | Path) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    task: Any = description.task
    stored = {"format": FORMAT, "version": description.version, "kind": description.kind}
    stored |= {name: asdict(item) if is_dataclass(item) else item for name, item in vars(description).items()}  # type: ignore[arg-type]
    stored |= {"task": task.name} | ({} if isinstance(description, TextDescription) else asdict(task))
    if isinstance(description, TokenDescription):
        stored["tokenizer"] = description.tokenizer.name
        if isinstance(description.tokenizer, HuggingFace):
            with replacing(Path(folder, TOKENIZER_FILE)) as file:
                file.write_bytes(description.tokenizer.definition)
    if description.version == 1:
        _as_version_1(stored)
    with replacing(Path(folder, DESCRIPTION_FILE)) as file:
        file.write_bytes(json.dumps(stored, indent=2).encode() + b"\n")


def _as_version_1(stored: dict[str, Any]) -> None:
    stored.get("table", {}).pop("image_column", None)
    for name in ("task", *("deep", "table") * (stored["kind"] == "images")):
        del stored[name]


def load_description(folder: str | Path) -> Description:
    path = Path(folder, DESCRIPTION_FILE)
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a run of `translution train`: it has no {DESCRIPTION_FILE}")
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if (version := stored["version"]) not in range(1, VERSION + 1):
            raise ValueError(f"it has version {version} and this release reads up to {VERSION}; upgrade translution")
        values: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}
        if (kind := values.pop("kind")) not in _KINDS:
            raise ValueError(f"its kind is {kind!r}, expected one of {', '.join(_KINDS)}")
        task = values.pop("task", "classification")
        if not issubclass(_KINDS[kind], TextDescription):
            values["task"] = _stored_task(task, values)
        values["cut"] = Cut(**values["cut"])
        if "table" in values:
            values["table"] = TableOptions(**values["table"])
        if "tokenizer" in values:
            values["tokenizer"] = _stored_tokenizer(str(values["tokenizer"]), Path(folder, TOKENIZER_FILE))
        return _KINDS[kind](**values)
    except KeyError as error:
        raise ValueError(f"cannot read {path}: it lacks the field {error}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _stored_task(name: str, values: dict[str, Any]) -> LabelledTask:
    """Takes the task's own fields out of `values`."""
    if name not in TASKS:
        raise ValueError(f"its task is {name!r}, expected one of {', '.join(TASKS)}")
    kind: Any = Atomistic if "with_forces" in values else TASKS[name]
    return kind(**{own.name: values.pop(own.name) for own in fields(kind)})


def _stored_tokenizer(name: str, path: Path) -> Tokenizer:
    if name == Bytes.name:
        return Bytes()
    if name.startswith("ids:"):
        return Ids(name)
    tokenizer = HuggingFace(path.read_bytes(), path)
    if tokenizer.name != name:
        raise ValueError(f"{path} is not the tokenizer that the run was trained with")
    return tokenizer
