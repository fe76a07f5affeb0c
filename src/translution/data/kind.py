"""What every kind of data provides. An instance is a run's preprocessing: fitted once, stored, and then applied."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from translution.data.cut import Cut, Units
from translution.data.files import Reader, Reading
from translution.data.options import Augment, DataOptions
from translution.data.sampling import Sampler
from translution.tasks.base import Task

Batch = tuple[Any, Tensor]  # inputs and targets


class Split(ABC):
    """Examples that stay on disk, or in their table, until a batch needs them."""

    name: str  # of the user's file or folder
    kind: Any  # the preprocessing, once it is fitted

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def epoch(self) -> int:
        """The training examples that make one pass."""
        return len(self)

    @property
    def trainable(self) -> int:
        """How much there is to learn from: examples, or tokens of running text."""
        return len(self)

    @abstractmethod
    def size(self) -> str: ...

    @abstractmethod
    def digest(self) -> str:
        """A hash that changes with the examples and their labels, but not with where they are kept."""

    @abstractmethod
    def units(self, cut: Cut) -> Units: ...

    @abstractmethod
    def select(self, kept: np.ndarray) -> Self:
        """The split of some of its units."""

    def grain(self) -> int:
        """The size of unit that suits this split, if it has a choice."""
        return 0

    @abstractmethod
    def prepared(self, kind: Any, notes: list[str]) -> Self:
        """The split under this preprocessing. Raises now, and not hours into a run, if they do not suit."""

    @abstractmethod
    def examples(self, indices: Sequence[int]) -> Batch:
        """The same at every call."""

    @abstractmethod
    def metrics(self, loss: float, count: int, observed: Tensor, indices: Sequence[int]) -> dict[str, Any]:
        """From the mean loss over `count` targets, and what the task observed of these examples."""

    def observe(self, outputs: Tensor, targets: Tensor, indices: Sequence[int]) -> Tensor:
        """A row for each of these examples, with what `metrics` needs of its outputs."""
        return self.kind.task.observe(outputs, targets)

    def decoded(self, model: nn.Module, indices: Sequence[int], device: torch.device) -> dict[str, Any]:
        """The metrics of what the model writes for these examples, if it writes."""
        return {}

    def baseline(self) -> float | None:
        """What a model that ignores its input scores, where `metrics` does not say."""
        return None


class Subject(NamedTuple):
    """One input for `inspect` to draw attention over, shown as its `picture` or by its tokens' `labels`."""

    name: str
    inputs: Tensor
    picture: np.ndarray | None = None
    labels: Sequence[str] = ()


class Graph(NamedTuple):
    """The one input of an exported model."""

    name: str
    meaning: str
    example: Tensor  # of five rows
    metadata: Mapping[str, str] = {}


@dataclass(frozen=True, kw_only=True)
class Kind(ABC):
    name: ClassVar[str]  # in data.json
    holds: ClassVar[str]  # in messages
    family: ClassVar[str]  # of the models that read it
    other_families: ClassVar[tuple[str, ...]] = ()  # that do too
    best: ClassVar[str] = ""  # the rule that `train` follows, if not its family's
    readers: ClassVar[tuple[Reader, ...]]
    flags: ClassVar[tuple[str, ...]]  # the data options that apply, beyond its reader's
    batch_size: ClassVar[int] = 32
    causal: ClassVar[bool] = False

    skip_bad: bool = False

    @classmethod
    def read_by(cls, family: str) -> bool:
        return family in (cls.family, *cls.other_families)

    @classmethod
    @abstractmethod
    def takes(cls, source: Any) -> bool:
        """Whether what one of its readers returned is of this kind."""

    @classmethod
    @abstractmethod
    def splits(cls, sources: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
        """The splits before any cut or preprocessing."""

    @classmethod
    @abstractmethod
    def fit(cls, splits: Mapping[str, Any], reading: Reading, earlier: "Self | None") -> Self:
        """Settles what is open, from the training split. What `earlier`, the run of --init, settled is kept."""

    @abstractmethod
    def model_options(self) -> dict[str, Any]:
        """The options of `create_model` that the data decides."""

    def model_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those that it suggests for a model of its `family`, beside the ones `given`."""
        for name in given.keys() & {"patch_size", "stem"}:
            raise ValueError(f"--{name.replace('_', '-')} is for images, but the data is {self.holds}")
        return {}

    @abstractmethod
    def summary(self, train: Any) -> list[str]:
        """The task and the input, for the user."""

    def adjusted(self, options: DataOptions) -> Self:
        """For scoring at the size, or on the canvas, that `options` ask for."""
        return self

    def decoding(self, **options: Any) -> Self:
        """With these options of beam search, where they are not None."""
        for name in (name for name, value in options.items() if value is not None):
            raise ValueError(f"--{name.replace('_', '-')} is for translation, but the run reads {self.holds}")
        return self

    def resizing(self) -> dict[str, Any]:
        """The keywords of `resize` that bring a model to this input's size."""
        return {}

    @property
    def at_once(self) -> int:
        """Examples in a batch, outside training."""
        return 64

    @property
    def second_order(self) -> bool:
        """Whether the outputs hold a gradient, so that training takes second derivatives."""
        return False

    @property
    def calibrates(self) -> bool:
        """Whether training fits the probabilities to the validation split."""
        return False

    def suited(self, train: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """A rule's defaults for this data: without any augmentation that does not apply, or would change a label."""
        return {name: value for name, value in defaults.items() if name not in vars(Augment())}

    def preload(self, split: Any, seconds: float) -> None:  # noqa: B027
        """Spends up to that long on what would slow the first epoch alone, and so mislead a timing."""

    def check_training(self, split: Any, augment: Augment) -> None:
        if any(vars(augment).values()):
            raise ValueError(f"augmentation is for images, which {split.name} does not hold")

    @abstractmethod
    def training_batch(self, split: Any, sampler: Sampler, step: int, rows: range, augment: Augment) -> Batch: ...

    def outputs(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> Batch:
        """The model's outputs for a batch, and the targets that go with them, both on the device."""
        return module(moved(inputs, device)), moved(targets, device)

    def scored(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """A batch's summed loss, and the outputs that the task observes."""
        task: Task = self.task  # type: ignore[attr-defined]
        outputs, placed = self.outputs(module, inputs, targets, device)
        return task.loss(outputs, placed), outputs

    def generator(self, run: object) -> Any:
        """The tokenizer, if the run writes text."""
        raise ValueError(f"{run} is a classifier or a regressor, which writes no text; use `translution predict`")

    def predictor(self, run: object) -> Any:
        """This preprocessing, if the run labels examples."""
        return self

    def potential(self, run: object) -> Any:
        """This preprocessing, if the run gives the energy of atoms."""
        raise ValueError(f"{run} was not trained on one energy from XYZ files, so it is no calculator")

    def subject(self, file: Path | None, prompt: str | None, model: Any) -> Subject | str:
        """What to draw attention over, or why nothing is drawn."""
        if prompt is not None or file is not None:
            raise ValueError(f"the run was trained on {self.holds}, whose attention is not drawn; give no input")
        return f"attention over {self.holds} is not drawn"

    def graph(self) -> Graph:
        raise ValueError(f"a model of {self.holds} searches for neighbours, which ONNX cannot; use translution.predict")

    def from_graph(self, inputs: Tensor) -> Tensor:
        """An exported model's input as a batch."""
        return inputs


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_pinned())


def mask_of(present: Tensor, device: torch.device) -> dict[str, Tensor]:
    """A model's keyword for its padding. With none it can take faster paths, but an export must serve any input."""
    return {"mask": present.to(device)} if torch.compiler.is_exporting() or not present.all() else {}
