"""What a user can choose about data. Imports neither torch nor numpy, so that `--help` stays quick."""

import codecs
import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from translution.checks import one_of

Canvas = Literal["static", "dynamic"]
Documents = Literal["apart", "joined"]

MAX_EXAMPLE_VALUES = 2**28  # a 512³ volume is half of this
MAX_CONTEXT = 2**24
SEQUENCE_LAYOUTS = ("NT", "NTC", "NCT")
POINT_LAYOUTS = ("NPC", "NCP")
LAYOUTS = ("NHW", "NHWC", "NCHW", "NDHW", "NDHWC", "NCDHW", *SEQUENCE_LAYOUTS, *POINT_LAYOUTS)
TASK_NAMES = ("classification", "multilabel", "regression", "segmentation", "language", "translation")
SEPARATORS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How to read a table, where its contents leave that open. A run remembers what `train` settled."""

    separator: str | None = None
    """tab, comma, semicolon, pipe or any one character; none for one text a line. Default: told from the rows."""
    header: Literal["yes", "no"] | None = None
    """Whether the first row names the columns. Default: told from the rows."""
    text_column: str | None = None
    """The text's column: its name, or its number from 1. Default: told from the header or the rows."""
    label_column: str | None = None
    """The label's column, likewise. Several, as a,b,c, give several targets, or a column of 0 and 1 for each class.
    In XYZ files, a key of the comment lines."""
    image_column: str | None = None
    """The column that names image files, likewise."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, which settles whether 1.250 is over a thousand. Default: told from the other numbers."""
    encoding: str | None = None
    """That of tables and text files, such as cp1251 or shift_jis. Default: UTF-8, UTF-16 or Windows-1252."""

    def __post_init__(self) -> None:
        for name in ("text_column", "label_column", "image_column"):
            if (given := getattr(self, name)) is not None:
                several = given if isinstance(given, list | tuple) else [given]
                object.__setattr__(self, name, ",".join(map(str, several)))
        if self.text_column and self.image_column:
            raise ValueError("got both --text-column and --image-column; a model reads one of them")
        if isinstance(self.header, bool):
            object.__setattr__(self, "header", "yes" if self.header else "no")
        if self.header not in (None, "yes", "no"):
            raise ValueError(f"header must be 'yes' or 'no', got {self.header!r}")
        if self.decimal is not None:
            one_of("decimal", self.decimal, ("point", "comma"))
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ValueError(f"encoding must be one such as utf-8 or cp1252, got {self.encoding!r}") from None
        if self.separator == "\\t":
            object.__setattr__(self, "separator", "tab")
        mark = self.separator
        if mark not in (None, "none", *SEPARATORS) and (len(str(mark)) != 1 or str(mark) in '"\r\n'):
            raise ValueError(f"separator must be {', '.join(SEPARATORS)}, none or one character, got {mark!r}")

    def given(self, name: str) -> Any:
        """An option's value, or None if it is the default."""
        return None if (value := getattr(self, name)) == getattr(type(self), name) else value

    @property
    def tabular(self) -> bool:
        """Whether any option says that the data is a table."""
        return any(getattr(self, name) for name in TABLE_FLAGS if name != "encoding")


TABLE_FLAGS = tuple(option.name for option in fields(TableOptions))


@dataclass(frozen=True, kw_only=True)
class Schema(TableOptions):
    """How a run's training table was read. Its columns are given by number."""

    names: tuple[str, ...] = ()  # one for each column, and empty without a header
    ending: str = ""  # of the file
    bare_titles: bool = False  # whether incomplete first rows are passed over, as in the runs of earlier releases

    @property
    def input_name(self) -> str:
        return self.names[int(self.text_column or self.image_column or 1) - 1] if self.names else ""


@dataclass(frozen=True, kw_only=True)
class DataOptions(TableOptions):
    """How files become examples."""

    task: str | None = None
    """classification, multilabel, regression, segmentation, language or translation. Default: told from the labels."""
    source: str | None = None
    """What to translate: the language that ends the files' names, as in train.en; or a table's column."""
    target: str | None = None
    """The translations, likewise."""
    image_size: tuple[int, ...] | None = None
    """The model's input size: one number, or one per axis. Default: the data's own, up to the area of 224x224. With
    --canvas, the canvas's size, by default three times the image's. For sequences, the steps to pad to."""
    channels: int | None = None
    """1 for grey or 3 for colour. Default: the data's own."""
    canvas: Literal["static", "dynamic", "none"] | None = None
    """Put each image on a larger black canvas: in the centre (static) or anywhere (dynamic). Default: none, or that
    of --init."""
    center_crop: float | None = None
    """Keep only this fraction of the largest centred box of the input's proportions. ImageNet recipes use 0.875.
    Default: the whole image is resized."""
    mask_values: str | None = None
    """The classes in masks, such as 0,1,2 or '#000000,#ff0000'. Any other value is unlabelled. Default: every value,
    but for 255 among indices."""
    layout: str | None = None
    """The axes of .npz arrays: NHW, NHWC, NCHW, NDHW, NDHWC or NCDHW; for sequences of T steps, NT, NTC or NCT; for
    clouds of P points, NPC or NCP. Default: images or volumes, told from the shape."""
    cutoff: float | None = None
    """The distance within which points attend. Default: for XYZ files 5, or up to 6 in open crystals; for clouds,
    what holds about 16 points."""
    symmetry: Literal["rotation", "translation"] | None = None
    """What a model of points ignores: turns and shifts, or shifts alone. Default: rotation only for XYZ files."""
    core: Literal["yes", "no"] | None = None
    """Whether atoms repel where they come closer than any in the data. It takes eV and Å. Default: yes for energies."""
    energy_weight: float | None = None
    """In the loss, of the error in the energy per atom. Default: 2."""
    force_weight: float | None = None
    """In the loss, of the length of the error in an atom's force. Default: 1."""
    stress_weight: float | None = None
    """In the loss, of the error in the stress, times an atom's usual volume. 0 reads no stress. Default: 0.15."""
    stress_unit: Literal["ase", "GPa", "kbar"] | None = None
    """ase is the files' energy over their volume. GPa is beside eV and Å, and so is kbar, which has VASP's opposite
    sign. Default: ase, unless the values are too large for that."""
    axes: int | None = None
    """How many of a cloud's first channels are the position. Default: up to 3."""
    context: int | None = None
    """Tokens that the model reads at once. Default: for running text by the model's size, or 160 for the paper's; for
    labelled texts what the longest needs, up to 2,048."""
    tokenizer: str | None = None
    """'bpe:N' to learn one of N tokens from the training split, 'bytes', a Hugging Face name, a tokenizer.json, or
    'ids:N' for .bin files of N ids. Default: a BPE that suits the text, or bytes for the paper's models; GPT-2's for
    .bin files."""
    documents: Documents | None = None
    """Whether a language model reads each file, or each text between <|endoftext|> marks, apart from those before it.
    Default: apart, where its mixers can."""
    val_fraction: float = 0.1
    """The part of the training data held out when there is no validation split."""
    split_seed: int = 0
    """The seed of that cut."""
    skip_bad: bool = False
    """Leave out files that cannot be read, and rows that lack a text or a label."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task is not None:
            object.__setattr__(self, "task", one_of("task", str(self.task).lower().replace("-", ""), TASK_NAMES))
        for name in ("source", "target"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        if isinstance(self.mask_values, list | tuple):
            object.__setattr__(self, "mask_values", ",".join(map(str, self.mask_values)))
        if self.image_size is not None:
            size = (self.image_size,) if isinstance(self.image_size, int) else tuple(self.image_size)
            if not 1 <= len(size) <= 3 or not all(isinstance(side, int) and side > 0 for side in size):
                raise ValueError(f"image_size must be one to three positive integers, got {self.image_size!r}")
            object.__setattr__(self, "image_size", size)
        if self.channels is not None and self.channels < 1:
            raise ValueError(f"channels must be positive, got {self.channels}")
        if self.canvas not in (None, "static", "dynamic", "none"):
            raise ValueError(f"canvas must be 'static', 'dynamic' or 'none', got {self.canvas!r}")
        if self.center_crop is not None and not 0 < self.center_crop <= 1:
            raise ValueError(f"center_crop must be above 0 and at most 1, got {self.center_crop}")
        if self.layout not in (None, *LAYOUTS):
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, got {self.layout!r}")
        if self.cutoff is not None and not 0 < self.cutoff < math.inf:
            raise ValueError(f"cutoff must be a positive, finite number, got {self.cutoff}")
        if self.symmetry is not None:
            one_of("symmetry", self.symmetry, ("rotation", "translation"))
        for name, choices in (("core", ("yes", "no")), ("stress_unit", ("ase", "GPa", "kbar"))):
            if getattr(self, name) is not None:
                one_of(name, getattr(self, name), choices)
        for name in ("energy_weight", "force_weight", "stress_weight"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} must be finite and 0 or more, got {getattr(self, name)}")
        if self.documents is not None:
            one_of("documents", self.documents, ("apart", "joined"))
        if self.axes not in (None, 1, 2, 3):
            raise ValueError(f"axes must be 1, 2 or 3, got {self.axes}")
        if self.context is not None and not 1 <= self.context <= MAX_CONTEXT:
            raise ValueError(f"context must be from 1 to {MAX_CONTEXT:,}, got {self.context}")
        if not 0 < self.val_fraction < 1:
            raise ValueError(f"val_fraction must be between 0 and 1, got {self.val_fraction}")
        if not 0 <= self.split_seed < 2**32:
            raise ValueError(f"split_seed must be from 0 to {2**32 - 1}, got {self.split_seed}")


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Random changes to training images. The paper uses the first five on ImageNet, with mixup 0.8 and cutmix 1.0."""

    crop: bool = False
    """Crop 8% to 100% of the image at a random aspect ratio, then resize."""
    flip: bool = False
    """Mirror half of the images left to right."""
    rand_augment: bool = False
    """Apply RandAugment: two operations of magnitude 9."""
    mixup: float = 0.0
    """MixUp's alpha; 0 is off."""
    cutmix: float = 0.0
    """CutMix's alpha; 0 is off. With both on, each batch gets one of the two."""
    shift: float | None = None
    """Move each image by up to this share of its sides. Unset: none, or for a pyramid 1/16 to 1/8 where that keeps
    the labels."""
    zoom: float | None = None
    """Scale each image and its mask by up to 1 + this, either way. Unset: by how often the run sees its data."""
    smoothing: float | None = None
    """The share of each label that is spread over all classes or tokens. A classifier's probabilities are then
    calibrated on the validation split. Unset: 0.2 for a pyramid, 0.1 for translation, and else none."""

    def __post_init__(self) -> None:
        for name in ("shift", "zoom", "smoothing"):
            if not 0 <= (getattr(self, name) or 0) < 1:
                raise ValueError(f"{name} must be from 0 to below 1, got {getattr(self, name)}")
        for name in ("mixup", "cutmix"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be 0 or more, got {getattr(self, name)}")
