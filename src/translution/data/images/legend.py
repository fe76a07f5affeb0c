"""The classes that a mask's pixels stand for, whether it holds indices, a palette or colours."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from translution.checks import some
from translution.data.images.pictures import opened, upright, upright_size
from translution.extras import require
from translution.tasks.base import IGNORED

MAX_CLASSES = 1024
UNLABELLED = 255  # among indices
_GREY, _COLOURED = 0x010101, 2**24  # a colour is 0xRRGGBB; and this is added where a value would be a grey level
_ENOUGH = 8  # masks, among which a value that only one holds is suspect
_ADVICE = "correct it, or list the classes with --mask-values, and any other value is unlabelled"


class Shade(NamedTuple):
    """The pixels of one value in one mask. What the file does not say is −1."""

    index: int  # type: ignore[assignment]
    colour: int
    pixels: int


class Survey(NamedTuple):
    paletted: bool
    size: tuple[int, int]
    shades: list[Shade]
    digest: bytes


def read_mask(path: str) -> tuple[np.ndarray, Survey]:
    """(height, width) indices, or else colours; and what they are. A transparent pixel is black."""
    with open(path, "rb") as file, opened(path, file) as image:
        lossy, colours = image.format in ("JPEG", "MPO"), image.mode[0] not in "1LIFP"
        if colours or image.mode == "LA":
            rgba = np.asarray(image.convert("RGBA"))
            values = (rgba[..., :3] @ np.array([2**16, 2**8, 1], np.int32)) * (rgba[..., 3] > 0)
        else:
            values = np.asarray(image.convert("L") if image.mode == "1" else image)
        palette = image.getpalette() if image.mode == "P" else None
        values, size, colours = upright(image, values), upright_size(image), colours or image.mode == "LA"
    if lossy:
        raise ValueError(f"{path} is a JPEG, whose compression blends a mask's values; save the masks as PNG")
    if values.ndim != 2 or not 0 <= values.min() <= values.max() < (2**24 if colours else 2**16) or (values % 1).any():
        raise ValueError(f"{path} is no mask: expected whole numbers from 0 to 65,535, or colours")
    values = values if values.dtype == np.uint8 else values.astype(np.int32)
    starts = np.flatnonzero(np.diff(flat := values.ravel(), prepend=flat[:1] + 1))  # a mask has long runs
    found, places = np.unique(flat[starts], return_inverse=True)
    if len(found) > MAX_CLASSES:
        raise ValueError(f"{path} has {len(found):,} different values, past the limit of {MAX_CLASSES:,} classes")
    shades = []
    for value, pixels in zip(found.tolist(), np.bincount(places, np.diff(starts, append=flat.size)), strict=True):
        shown = value * _GREY if value < 256 else -1
        shown = shown if palette is None else int.from_bytes(bytes(palette[3 * value : 3 * value + 3]))
        shades.append(Shade(-1, value, int(pixels)) if colours else Shade(value, shown, int(pixels)))
    digest = hashlib.sha256(
        starts.astype("<i8").tobytes() + flat[starts].astype("<i4").tobytes() + repr(shades).encode()
    )
    return values, Survey(palette is not None, size, shades, digest.digest()[:8])


@dataclass(frozen=True)
class Legend:
    form: Literal["palette", "grey", "colour"]
    values: tuple[int, ...] = ()  # of each class: an index, a grey level, or a colour
    colours: tuple[int, ...] = ()  # of a palette, for each class and then any for `UNLABELLED`
    listed: bool = False  # by the user, so that any other value is unlabelled

    @classmethod
    def of(cls, masks: Mapping[str, Survey], listed: Sequence[int] | None, notes: list[str]) -> Self:
        """From the training masks, by their paths."""
        shades = {shade[:2] for mask in masks.values() for shade in mask.shades}
        palette = dict(shades)
        if all(mask.paletted for mask in masks.values()) and len(palette) == len(shades):
            blank = cls("palette")
        else:
            blank = cls("grey" if all(colour < 0 or colour % _GREY == 0 for _, colour in shades) else "colour")
        holders: dict[int, list[str]] = {}
        for name, mask in masks.items():
            for value in {blank.value(shade, mask) for shade in mask.shades}:
                holders.setdefault(value, []).append(name)
        values = (
            blank._classes(holders, len(masks), notes) if listed is None else blank._chosen(holders, listed, palette)
        )
        if not 2 <= len(values) <= MAX_CLASSES:
            raise ValueError(
                f"the masks, such as {next(iter(masks))}, have {len(values):,} class(es), "
                f"{some([*map(blank.name, values)])}; expected 2 to {MAX_CLASSES:,}"
            )
        colours = [palette[value] for value in (*values, UNLABELLED) if value in palette and blank.form == "palette"]
        return cls(blank.form, tuple(values), tuple(colours), listed is not None)

    def _classes(self, holders: Mapping[int, list[str]], masks: int, notes: list[str]) -> list[int]:
        values = sorted(holders)
        common = [value for value in values if len(holders[value]) > 1 or masks < _ENOUGH] or values
        others = [value for value in common if value != UNLABELLED] or [0]
        indexed = self.form != "colour" and 0 < others[-1] < max(64, 2 * len(others)) and values != [0, UNLABELLED]
        binary = self.form != "colour" and others == [0] and UNLABELLED not in common
        for value in sorted({*values} - {*common}):
            expected = (indexed and (value <= others[-1] + 1 or value == UNLABELLED)) or (binary and len(values) == 2)
            if not expected:
                raise ValueError(
                    f"{holders[value][0]} has the value {self.name(value)}, which no other mask has; {_ADVICE}"
                )
        if self.form != "colour" and len(others) > 32 and {0, 255} <= {*values} and others[-1] >= 240:
            raise ValueError(
                f"{holders[others[-1]][0]} has many levels of grey, as if its edges were blended; {_ADVICE}"
            )
        if not (indexed and UNLABELLED in holders):
            return values
        if values == [0, 1, UNLABELLED] and {*holders[1]}.isdisjoint(holders[UNLABELLED]):
            raise ValueError(f"{holders[1][0]} holds 0 and 1, but {holders[UNLABELLED][0]} holds 0 and 255; {_ADVICE}")
        notes.append(f"Pixels of {UNLABELLED} are unlabelled: they count in neither the loss nor the scores.")
        return [value for value in values if value != UNLABELLED]

    def _chosen(self, holders: Mapping[int, list[str]], listed: Sequence[int], palette: Mapping[int, int]) -> list[int]:
        """A listed colour has `_COLOURED` added."""
        by_colour = {
            "palette": {colour: index for index, colour in palette.items()},
            "grey": {value * _GREY: value for value in holders},
            "colour": {value: value for value in holders},
        }[self.form]
        values = [by_colour.get(value - _COLOURED, -1) if value >= _COLOURED else value for value in listed]
        if absent := [own for own, value in zip(listed, values, strict=True) if value not in holders]:
            held = some([*map(self.name, sorted(holders))], 12)
            raise ValueError(f"no training mask has the value {Legend('grey').name(absent[0])}; they have {held}")
        return sorted({*values})

    def name(self, value: int) -> str:
        return f"#{value % _COLOURED:06x}" if self.form == "colour" or value >= _COLOURED else str(value)

    def value(self, shade: Shade, mask: Survey) -> int:
        """A mask may be saved in another form than the run's, as when a tool makes it smaller."""
        index, colour = shade[:2]
        if self.form == "colour":
            return colour
        if self.form == "palette":
            known = dict(zip((*self.values, UNLABELLED), self.colours, strict=False))
            if index >= 0 and (not mask.paletted or known.get(index, colour) == colour):
                return index
            if found := [value for value, own in known.items() if own == colour]:
                return found[0]
        elif colour >= 0 and colour % _GREY == 0:
            return colour // _GREY
        return index if index >= 0 else colour + _COLOURED

    @cached_property
    def _places(self) -> dict[int, int]:
        unlabelled = self.form != "colour" and not self.listed
        return ({UNLABELLED: IGNORED} if unlabelled else {}) | {value: place for place, value in enumerate(self.values)}

    def places(self, name: str, mask: Survey) -> list[int]:
        """The class of each of a mask's shades, or `IGNORED`."""
        values = [self.value(shade, mask) for shade in mask.shades]
        if not self.listed and (unknown := [value for value in values if value not in self._places]):
            held = some([*map(self.name, self.values)], 12)
            raise ValueError(f"{name} has the value {self.name(unknown[0])}, which training lacks (it has {held})")
        return [self._places.get(value, IGNORED) for value in values]

    def counts(self, masks: Mapping[str, Survey]) -> np.ndarray:
        """The pixels of each class."""
        counts = Counter[int]()
        for name, mask in masks.items():
            for place, shade in zip(self.places(name, mask), mask.shades, strict=True):
                counts[place] += shade.pixels
        return np.array([counts[place] for place in range(len(self.values))])

    def classes_in(self, path: str) -> np.ndarray:
        """(height, width) of int16."""
        values, mask = read_mask(path)
        found = np.array([shade.colour if shade.index < 0 else shade.index for shade in mask.shades], values.dtype)
        return np.array(self.places(path, mask), np.int16)[found.searchsorted(values)]

    def drawn(self, classes: np.ndarray) -> np.ndarray:
        """As the training masks hold them: (height, width) values, or (height, width, 3) colours."""
        if self.form == "colour":
            return np.array([[*value.to_bytes(3)] for value in self.values], np.uint8)[classes]
        return np.array(self.values, np.min_scalar_type(self.values[-1]))[classes]

    def picture(self, drawn: np.ndarray) -> Any:
        image = require("PIL.Image", "images").fromarray(drawn)
        if self.form == "palette":
            colours = dict(zip(self.values, self.colours, strict=False))
            image.putpalette(b"".join(colours.get(index, 0).to_bytes(3) for index in range(256)))
        return image


def listed_values(text: str) -> list[int]:
    """From --mask-values."""
    try:
        words = [word.strip() for word in text.split(",")]
        return [_COLOURED + int(word[1:], 16) if word[:1] == "#" and len(word) == 7 else int(word) for word in words]
    except ValueError:
        raise ValueError(f"--mask-values must be such as 0,1,2 or #000000,#ff0000; got {text!r}") from None
