"""Images and volumes, for a pyramid or a ViT. An example is (*size, channels) until it joins a batch."""

import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from translution.data.arrays.idx import IDX
from translution.data.arrays.npz import NPZ, is_array
from translution.data.arrays.source import ArraySource, as_array
from translution.data.files import Reader, Reading, ending
from translution.data.images import fitting
from translution.data.images.augment import augmented, check_augment, mixed, shifted, survives_shifts
from translution.data.images.files import PictureFiles
from translution.data.images.folders import FOLDERS
from translution.data.images.inputs import inputs_in, stacked
from translution.data.images.pictures import is_picture, pixels_of
from translution.data.images.pixels import resized, with_channels
from translution.data.images.scale import Scale
from translution.data.kind import Batch, Graph, Subject
from translution.data.labelled import Input, Labelled, LabelledSplit
from translution.data.options import MAX_EXAMPLE_VALUES, Augment, Canvas, DataOptions
from translution.data.patches import Size, patch_for, per_axis
from translution.data.sampling import Sampler
from translution.data.tables.source import TABLES
from translution.layers.spec import format_value

_UNDECODED = (".heic", ".heif", ".svg", ".dcm", ".dng", ".jp2", ".jxl")  # pictures too, so `predict` fails on them


@dataclass(frozen=True, kw_only=True)
class Images(Labelled):
    """A model's input is `(value / white - mean) / std`."""

    name = holds = noun = "images"
    family, other_families, best, batch_size = "vit", ("pyramid",), "pyramid", 64
    readers: ClassVar[tuple[Reader, ...]] = FOLDERS, TABLES, NPZ, IDX
    flags: ClassVar[tuple[str, ...]] = "image_size", "channels", "canvas", "center_crop"

    image_size: Size  # the model's input
    object_size: Size  # what an image is resized to: smaller than `image_size` only on a canvas
    mean: tuple[float, ...]  # of each channel
    std: tuple[float, ...]
    scale: Scale = field(default_factory=Scale)
    canvas: Canvas | None = None
    center_crop: float | None = None
    layout: str | None = None
    stem: str = "linear"  # unless the model or a flag names another. A norm on each patch would erase its brightness.

    def __post_init__(self) -> None:
        DataOptions(image_size=self.image_size, layout=self.layout, center_crop=self.center_crop)
        if math.prod(self.image_size) * self.channels > MAX_EXAMPLE_VALUES:
            raise ValueError(f"image_size {self.image_size} is past the limit of {MAX_EXAMPLE_VALUES:,} values")
        if len(self.mean) != len(self.std) or min(self.scale.white, *self.std) <= 0:
            raise ValueError("expected a positive white, and a mean and a positive std for each channel")
        if not all(0 < inner <= outer for inner, outer in zip(self.object_size, self.image_size, strict=True)):
            raise ValueError(f"images of size {self.object_size} do not fit a canvas of image_size {self.image_size}")

    @property
    def channels(self) -> int:
        return len(self.mean)

    @classmethod
    def takes(cls, source: Any) -> bool:
        return type(source) is PictureFiles or (isinstance(source, ArraySource) and "H" in source.layout)

    @classmethod
    def noun_for(cls, source: Any) -> str:
        return "volumes" if "D" in getattr(source, "layout", "") else "images"

    @classmethod
    def fit(cls, splits: Mapping[str, Any], reading: Reading, earlier: Self | None) -> Self:
        fields, sample = fitting.survey(train := splits["train"], reading, earlier)
        kind = cls(**cls.common(train, reading), **fields)
        if earlier and (bool(earlier.canvas), earlier.channels) == (bool(kind.canvas), kind.channels):
            return replace(kind, mean=earlier.mean, std=earlier.std)
        if kind.canvas:  # where black stays 0
            return kind
        return replace(kind, **fitting.moments(kind.example(train.source, index) for index in sample))

    def model_options(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "channels": self.channels, "classes": len(self.task.outputs)}

    def model_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"patch_size": patch_for(self.image_size, given.get("patch_size")), "stem": given.get("stem", self.stem)}

    def input_summary(self) -> str:
        canvas = f", each of {format_value(self.object_size)} on a {self.canvas} canvas" * bool(self.canvas)
        noun, channels = "images" if len(self.image_size) == 2 else "volumes", f"channel{'s' * (self.channels > 1)}"
        return f"{noun} of {format_value(self.image_size)}, with {self.channels} {channels}{canvas}"

    def adjusted(self, options: DataOptions) -> Self:
        if options.canvas and not (self.canvas and options.canvas != "none"):
            raise ValueError(f"cannot use a {options.canvas} canvas: the run was trained without --canvas")
        size = per_axis(options.image_size or self.image_size, len(self.image_size))
        own, canvas = self.object_size if self.canvas else size, options.canvas or self.canvas
        return replace(self, image_size=size, object_size=own, canvas=canvas)  # type: ignore[arg-type]

    def resizing(self) -> dict[str, Any]:
        """On a canvas things keep their scale, so tables are extended."""
        return {"image_size": self.image_size, "mode": "extend" if self.canvas else "interpolate"}

    def check(self, split: LabelledSplit, notes: list[str]) -> None:
        sample = split.sample(fitting.SAMPLED)
        self.example(split.source, sample[0])
        if isinstance(split.source, ArraySource) and split.source.array.dtype != np.uint8:
            self.scale.check(split.name, max(split.source.read(index).max() for index in sample))

    def conformed(self, name: str, raw: np.ndarray) -> np.ndarray:
        """The example at its own size, on the run's scale and with its channels."""
        if raw.ndim != len(self.image_size) + 1:
            raise ValueError(f"{name} has examples of size {raw.shape[:-1]}, expected {len(self.image_size)} axes")
        return with_channels(name, self.scale.applied(name, raw), self.channels)

    def prepare(self, name: str, raw: np.ndarray) -> np.ndarray:
        return resized(self.conformed(name, raw), self.object_size, self.center_crop)

    def given(self, name: str, raw: np.ndarray) -> np.ndarray:
        """`prepare` for `predict`, where an input as large as the canvas is a canvas already."""
        return (self.conformed if self.canvas and raw.shape[:-1] == self.image_size else self.prepare)(name, raw)

    @property
    def decoded_size(self) -> int | None:
        """The side below which decoding smaller would lose detail, even in the smallest random crop."""
        return 4 * max(self.object_size)

    def read(self, source: Any, index: int) -> np.ndarray:
        return source.read(index, *(self.decoded_size, self.scale.deep) * isinstance(source, PictureFiles))

    def example(self, source: Any, index: int) -> np.ndarray:
        if not isinstance(source, PictureFiles):
            return super().example(source, index)
        store = source.store(self._decoding)
        return store[index] if index in store else store.keep(index, super().example(source, index))

    @property
    def _decoding(self) -> object:
        return self.object_size, self.center_crop, self.channels, self.scale

    def preload(self, split: Any, seconds: float) -> None:
        """Threads decode large pictures side by side. On small ones they would wait for Python."""
        if not isinstance(source := split.source, PictureFiles):
            return
        store, stop = source.store(self._decoding), time.monotonic() + seconds
        waiting, decode = (
            [index for index in split.members.tolist() if index not in store],
            partial(Labelled.example, self, source),
        )
        with ThreadPoolExecutor(threads := min(8, torch.get_num_threads())) as pool, warnings.catch_warnings():
            each = pool.map if math.prod(self.object_size) > 2**13 else map
            for start in range(0, len(waiting), 8 * threads):
                if time.monotonic() > stop or store.full:
                    return
                some = waiting[start : start + 8 * threads]
                for index, example in zip(some, each(decode, some), strict=True):
                    store.keep(index, example)

    def collate(self, examples: Sequence[np.ndarray], places: np.ndarray | None = None) -> Tensor:
        """(examples, channels, *image_size). An example smaller than that is put on black.

        `places` is (examples, axes), from 0 up to 1 over the corners that fit. The default is the centre.
        """
        size, wide = self.image_size, np.result_type(np.float32, *examples)
        batch = np.zeros((len(examples), self.channels, *size), wide)
        if alike := {(example.shape[:-1], example.dtype.char) for example in examples} == {(size, "B")}:
            np.divide(np.moveaxis(np.array(examples), -1, 1), np.float32(255), out=batch)
        for row, example in enumerate(() if alike else examples):
            box = []
            for axis, (outer, inner) in enumerate(zip(size, example.shape, strict=False)):
                corner = (outer - inner) // 2 if places is None else int(places[row, axis] * (outer - inner + 1))
                box.append(slice(corner, corner + inner))
            values = example.transpose(-1, *range(len(size)))
            batch[row][(slice(None), *box)] = values / np.float32(255) if example.dtype == np.uint8 else values
        batch -= np.array(self.mean, wide).reshape(-1, *[1] * len(size))
        batch /= np.array(self.std, wide).reshape(-1, *[1] * len(size))
        return torch.from_numpy(batch).float()

    def batch(self, split: LabelledSplit, rows: np.ndarray) -> Tensor:
        places = _places(len(split), len(self.image_size))[rows] if self.canvas == "dynamic" else None
        return self.collate([self.example(split.source, index) for index in split.members[rows].tolist()], places)

    def suited(self, train: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Only a class is sure to stay what it is when its image moves, and not even every class."""
        if self.task.name != "classification":
            return super().suited(train, defaults)
        moves = defaults.get("shift") and not self.canvas and _survives_shifts(train, defaults["shift"])
        return {name: value for name, value in defaults.items() if name != "shift" or moves}

    def check_training(self, split: Any, augment: Augment) -> None:
        if augment.zoom:
            raise ValueError("--zoom is for images with masks; --crop scales others")
        if augment.smoothing and self.task.name != "classification":
            raise ValueError(f"--smoothing is for classification, but the task is {self.task.name}")
        check_augment(split.name, (self.example(split.source, index) for index in split.sample(16)), augment)

    def training_batch(self, split: Any, sampler: Sampler, step: int, rows: range, augment: Augment) -> Batch:
        """MixUp and CutMix blend each example with the one before it, and their targets too."""
        blends, moves = augment.mixup or augment.cutmix, self.canvas == "dynamic"
        wanted = [(rows.start - 1) % sampler.batch_size, *rows] if blends else rows
        targets = torch.from_numpy(split.targets[indices := sampler.indices(step, wanted)])
        if moves or augment.crop or augment.flip or augment.rand_augment:
            randoms = [sampler.for_example(step, row) for row in wanted]
            places = np.array([random.random(len(self.image_size)) for random in randoms])
            examples, source = [], split.source
            for index, random in zip(split.members[indices].tolist(), randoms, strict=True):
                whole = self.conformed(source.where(index), self.read(source, index))
                examples.append(augmented(whole, random, self.object_size, self.center_crop, augment))
            inputs = self.collate(examples, places if moves else None)
        else:
            inputs = self.batch(split, np.array(indices, np.int64))
        random = sampler.for_batch(step)
        if augment.shift:
            inputs = shifted(inputs, random.random((sampler.batch_size, len(self.image_size)))[wanted], augment.shift)
        if blends or augment.smoothing:
            targets, share = self.task.blendable(targets), augment.smoothing or 0
            targets = targets * (1 - share) + share / targets.shape[1]
        return mixed(inputs, targets, augment, random) if blends else (inputs, targets)

    def is_input(self, name: str) -> bool:
        return is_picture(name) or is_array(name) or ending(name) in _UNDECODED

    def inputs_in(self, file: Path, reading: Reading) -> Iterator[Input | Exception]:
        return inputs_in(self, file, reading)

    def inputs_of(self, name: str, value: Any) -> Iterator[Input]:
        if hasattr(value, "getbands"):
            yield {}, self.given(name, pixels_of(name, value, deep=self.scale.deep))
        else:
            yield from (({}, example) for example in stacked(self, name, as_array(name, value)))

    def subject(self, file: Path | None, prompt: str | None, model: Any) -> Subject:
        if prompt is not None:
            raise ValueError("--prompt is for text, but the run was trained on images; give a file with --input")
        example = np.zeros((*self.image_size, self.channels), np.uint8)
        if isinstance(found := next(self.inputs_in(file, Reading())) if file else ({}, example), Exception):
            raise found
        inputs = self.collate([found[1]])
        name = file.name if file else "a blank image, which shows what position alone attracts"
        return Subject(name, inputs, inputs[0].movedim(0, -1).numpy() * self.std + self.mean)

    def graph(self) -> Graph:
        standard = torch.randn(5, *self.image_size, self.channels) * torch.tensor(self.std) + torch.tensor(self.mean)
        axes = "height, width" if len(self.image_size) == 2 else "depth, height, width"
        fitted = f"resized to {format_value(self.object_size)}" + " and centred on black" * bool(self.canvas)
        crop = f"cropped to {self.center_crop:g} of the largest centred box, then " if self.center_crop else ""
        meaning = f"(batch, channels, {axes}), {crop}{fitted}, with values up to {self.scale.white:g}"
        return Graph("images", meaning, (standard * self.scale.white).movedim(-1, 1).contiguous())

    def from_graph(self, inputs: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).view(-1, *[1] * len(self.image_size)) for values in (self.mean, self.std))
        return (inputs / self.scale.white - mean) / std


@lru_cache(maxsize=2)
def _survives_shifts(train: Any, share: float) -> bool:
    count = min(512, max(32, 2**23 // (math.prod(train.kind.image_size) * train.kind.channels)))
    inputs, classes = train.examples(np.searchsorted(train.members, train.sample(count)))
    return survives_shifts(inputs, classes, share)


@lru_cache(maxsize=4)
def _places(count: int, axes: int) -> np.ndarray:
    return np.random.RandomState(0).random_sample((count, axes))  # a stream that NumPy promises never to change
