"""Images with a class for each pixel, for a pyramid with a decoder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.atomic import replacing
from translution.data.files import Reading
from translution.data.images.augment import moved_with_masks
from translution.data.images.kind import Images
from translution.data.images.legend import Legend, listed_values
from translution.data.images.masks import MASKED, MaskedFiles
from translution.data.images.pictures import opened
from translution.data.kind import Batch
from translution.data.labelled import LabelledSplit
from translution.data.options import Augment
from translution.data.patches import Size
from translution.data.sampling import Sampler
from translution.extras import require
from translution.tasks.segmentation import Segmentation, classes_at

_SIGNATURE = "Software", "translution"  # in the masks that `predict` writes, which alone it may replace


class Sized(NamedTuple):
    """An input of `predict`, which answers at its own size."""

    pixels: np.ndarray
    size: Size


class MaskedSplit(LabelledSplit):
    kind: "MaskedImages"

    @property
    def masks(self) -> dict[str, Any]:
        return dict(self.source.masks[index] for index in self.members)

    def observe(self, outputs: Tensor, targets: Tensor, indices: Sequence[int]) -> Tensor:
        """Each mask is scored at its own size, as `predict` would write it."""
        rows = []
        for logits, target, index in zip(outputs, targets, indices, strict=True):
            path, survey = self.source.masks[self.members[index]]
            truth = target if survey.size == target.shape else torch.from_numpy(self.kind.legend.classes_in(path))
            rows.append(self.kind.task.overlaps(classes_at(logits, survey.size), truth))
        return torch.stack(rows)

    def metrics(self, loss: float, count: int, observed: Tensor, indices: Sequence[int]) -> dict[str, Any]:
        return self.kind.task.metrics(observed)


@dataclass(frozen=True, kw_only=True)
class MaskedImages(Images):
    name, holds, family, best, batch_size = "masks", "images with masks", "pyramid", "segmenter", 8
    readers, flags = (MASKED,), ("image_size", "channels", "mask_values")

    task: Segmentation  # type: ignore[assignment]
    legend: Legend

    @classmethod
    def takes(cls, source: Any) -> bool:
        return isinstance(source, MaskedFiles)

    @classmethod
    def splits(cls, sources: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
        task: Any = None  # until the legend is known
        return {name: MaskedSplit(own, task, cls.noun, own.labels.values[:, 0]) for name, own in sources.items()}

    @staticmethod
    def common(train: Any, reading: Reading) -> dict[str, Any]:
        """The legend of --init is kept if it serves. A new one covers the masks that were held out, too."""
        masks, listed = dict(train.source.masks), reading.options.mask_values
        legend, counts = None if listed else reading.settled.get("legend"), None
        with suppress(ValueError):
            counts = legend and legend.counts(masks)
        if legend is None or counts is None:
            legend = Legend.of(masks, listed_values(listed) if listed else None, reading.notes)
        if not (counts := legend.counts(train.masks)).any():
            raise ValueError(f"the masks for {train.name} have no labelled pixel")
        task = Segmentation.of([*map(legend.name, legend.values)], counts)
        return {"task": task, "legend": legend, "skip_bad": reading.options.skip_bad}

    def model_options(self) -> dict[str, Any]:
        return super().model_options() | {"pool": "none"}

    def summary(self, train: Any) -> list[str]:
        return [f"task: {self.task.summary(self.legend.counts(train.masks))}", f"input: {self.input_summary()}"]

    @property
    def at_once(self) -> int:
        return self.batch_size

    @property
    def decoded_size(self) -> int | None:
        return None  # `predict` needs each input's own size

    def targets(self, source: Any) -> np.ndarray:
        return source.labels.values  # masks are read as batches need them

    def check(self, split: Any, notes: list[str]) -> None:
        super().check(split, notes)
        if not self.legend.counts(split.masks).any():
            raise ValueError(f"the masks for {split.name} have no labelled pixel")

    def batch_targets(self, split: LabelledSplit, rows: np.ndarray) -> Tensor:
        store, masks = split.source.store((self.legend, self.image_size)), []
        for index in split.members[rows].tolist():
            if index not in store:
                own = torch.from_numpy(self.legend.classes_in(split.source.masks[index][0]))
                resized = F.interpolate(own[None, None].float(), self.image_size, mode="nearest-exact")
            masks.append(store[index] if index in store else store.keep(index, resized[0, 0].short().numpy()))
        return torch.from_numpy(np.stack(masks)).long()

    def suited(self, train: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in defaults.items() if name != "smoothing"}

    def check_training(self, split: Any, augment: Augment) -> None:
        for name in ("rand_augment", "mixup", "cutmix", "smoothing"):
            if getattr(augment, name):
                raise ValueError(f"--{name.replace('_', '-')} does not apply to masks, whose labels are never blended")

    def training_batch(self, split: Any, sampler: Sampler, step: int, rows: range, augment: Augment) -> Batch:
        randoms = [sampler.for_example(step, row) for row in rows]
        inputs, masks = split.examples(sampler.indices(step, rows))
        return moved_with_masks(inputs, masks, randoms, augment)

    def given(self, name: str, raw: np.ndarray) -> Any:
        return Sized(self.prepare(name, raw), raw.shape[:-1])

    def collate(self, examples: Sequence[Any], places: np.ndarray | None = None) -> Tensor:
        return super().collate([own.pixels if isinstance(own, Sized) else own for own in examples])

    def answer(self, example: Sized, outputs: Tensor, top: int) -> dict[str, Any]:
        classes = classes_at(outputs, example.size)
        return self.task.answer(classes) | {"mask": self.legend.drawn(classes.numpy())}

    def written(self, answer: dict[str, Any], folder: Path, taken: set[str]) -> dict[str, Any]:
        stem = "-".join(
            str(part) for part in (Path(answer.get("file", "")).stem, answer.get("index", "")) if part != ""
        )
        names = (f"{stem}{f'-{copy}' * (copy > 1)}.png" for copy in range(1, len(taken) + 2))
        path = folder / next(name for name in names if name.casefold() not in taken)
        if path.exists():
            with path.open("rb") as file, opened(path, file) as image:
                ours = image.info.get(_SIGNATURE[0]) == _SIGNATURE[1]
            if not ours:
                raise FileExistsError(f"{path} exists and is no mask that `predict` wrote; choose another --out")
        taken.add(path.name.casefold())
        (info := require("PIL.PngImagePlugin", "images").PngInfo()).add_text(*_SIGNATURE)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as staged:
            self.legend.picture(answer["mask"]).save(staged, pnginfo=info)
        return answer | {"mask": str(path)}

    def graph(self) -> Any:
        graph = super().graph()
        return graph._replace(meaning=f"{graph.meaning}; the outputs have the classes on axis 1, at that size")
