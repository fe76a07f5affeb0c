"""Texts with a translation each, for an encoder-decoder. Its last id follows the tokenizer's, and ends a text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from translution.data.decoding import as_read
from translution.data.files import Reading
from translution.data.kind import Batch, Graph, moved
from translution.data.labelled import Input, Labelled, LabelledSplit
from translution.data.options import Augment
from translution.data.points import padded
from translution.data.sampling import Sampler
from translution.data.tables.sheets import is_table, read_columns
from translution.data.text.bpe import learn, sample_size, vocab_wanted
from translution.data.text.corpus import is_text
from translution.data.text.tokenizers import Bytes, tokenizer_in
from translution.data.text.tokens import CONTEXT, PADDING, TokenKind
from translution.data.translation.parallel import PARALLEL, lines_of
from translution.tasks.base import IGNORED
from translution.tasks.translation import Translation

LONGEST_CONTEXT = 1024  # by default
POOL = 128  # batches, among which the pairs are sorted by length
SEARCHED = 8192  # source tokens times beams, in one search


class Sentences(NamedTuple):
    """A batch's inputs. The sources have `PADDING` on the right."""

    sources: Tensor
    ids: Tensor
    smoothing: float = 0.0

    def tensor_split(self, pieces: int) -> list["Sentences"]:
        parts = zip(self.sources.tensor_split(pieces), self.ids.tensor_split(pieces), strict=True)
        return [Sentences(*part, self.smoothing) for part in parts]


class PairSplit(LabelledSplit):
    kind: "Translations"

    def texts(self, rows: Any) -> tuple[list[str], list[str]]:
        source, members = self.source, self.members[rows].tolist()
        return [*map(source.read, members)], [source.labels.words[source.labels.values[index, 0]] for index in members]

    @cached_property
    def ids(self) -> list[list[np.ndarray]]:
        """Of the sources, and of the translations."""
        return [self.kind.encode(side) for side in self.texts(slice(None))]

    def prepared(self, kind: Any, notes: list[str]) -> Self:
        vars(self).pop("ids", None)
        return super().prepared(kind, notes)

    def examples(self, indices: Sequence[int]) -> Batch:
        sources, targets = ([side[index] for index in indices] for side in self.ids)
        wanted = self.kind.collate(targets)
        ids = torch.cat([torch.full_like(wanted[:, :1], self.kind.end), wanted[:, :-1].clamp(min=0)], 1)
        return Sentences(self.kind.collate(sources), ids), wanted.masked_fill(wanted == PADDING, IGNORED)

    def metrics(self, loss: float, count: int, observed: Tensor, indices: Sequence[int]) -> dict[str, Any]:
        return self.kind.task.metrics(loss, count, 0)

    def decoded(self, model: nn.Module, indices: Sequence[int], device: torch.device) -> dict[str, Any]:
        answers = self.kind.answers(model, [self.ids[0][index] for index in indices], device, 1)
        return self.kind.task.compared([answer["output"] for answer in answers], self.texts([*indices])[1])


@dataclass(frozen=True, kw_only=True)
class Translations(TokenKind, Labelled):
    name, holds, noun = "translations", "texts with translations", "pairs"
    family, other_families, readers, batch_size = "seq2seq", ("convs2s",), (PARALLEL,), 64

    flags = (*TokenKind.flags, "text_column")

    task: Translation  # type: ignore[assignment]
    source: str  # a language, or a column
    target: str
    encoding: str | None = None
    beams: int = 5
    length_penalty: float = 1.0

    @classmethod
    def takes(cls, source: Any) -> bool:
        return True

    @classmethod
    def splits(cls, sources: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
        if reading.options.task not in (None, "translation"):
            raise ValueError(f"--task {reading.options.task} does not apply with --source and --target")
        task: Any = None  # until the tokenizer is known
        return {
            name: PairSplit(own, task, cls.noun, np.zeros(len(own.labels), np.int64)) for name, own in sources.items()
        }

    @classmethod
    def fit(cls, splits: Mapping[str, Any], reading: Reading, earlier: Self | None) -> Self:
        train, tokenizer = splits["train"], tokenizer_in(reading)
        texts = [
            text
            for pair in zip(*train.texts(np.searchsorted(train.members, train.sample(len(train)))), strict=True)
            for text in pair
        ]
        sizes = np.cumsum([*map(len, texts)])
        if (learned := vocab_wanted(reading, cls.family, int(sizes[-1]))) and tokenizer is None:
            tokenizer = learn(texts[: sizes.searchsorted(2 * sample_size(learned)) + 1], learned, spaced=True)
        tokenizer = tokenizer or Bytes()
        languages = {name: reading.get(name) for name in ("source", "target", "encoding")}
        context = reading.get("context", CONTEXT)
        kind = cls(task=Translation(tokenizer.unit), tokenizer=tokenizer, learned=learned, context=context, **languages)
        if reading.options.context or earlier or reading.get("fixed_size"):
            return kind
        longest = max(map(len, kind.encode(sorted(texts, key=len)[-256:]))) + 1
        return replace(kind, context=max(kind.context, min(LONGEST_CONTEXT, 32 * math.ceil(1.5 * longest / 32))))

    @property
    def end(self) -> int:
        return self.tokenizer.vocab

    @property
    def at_once(self) -> int:
        return 256

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.end + 1}

    def summary(self, train: Any) -> list[str]:
        return [f"task: translation from {self.source} to {self.target}", f"input: {self.input_summary()}"]

    def input_summary(self) -> str:
        return f"texts of up to {self.length}"

    def decoding(self, **options: Any) -> Self:
        return replace(self, **{name: value for name, value in options.items() if value is not None})

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        starts = range(0, len(texts), 4096)
        return [ids for start in starts for ids in self.tokenizer.encode_each(texts[start : start + 4096])]

    def targets(self, source: Any) -> np.ndarray:
        return source.labels.values

    def check(self, split: Any, notes: list[str]) -> None:
        if cut := sum(max(map(len, pair)) >= self.context for pair in zip(*split.ids, strict=True)):
            notes.append(f"Cut {cut:,} of {split.size()} in {split.name} to {self.length}; --context raises that.")

    def suited(self, train: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return dict(defaults)

    def check_training(self, split: Any, augment: Augment) -> None:
        super().check_training(split, replace(augment, smoothing=None))

    def prepare(self, name: str, raw: str) -> np.ndarray:
        return self.encode([raw])[0] if raw else np.zeros(0, np.int64)

    def collate(self, examples: Sequence[np.ndarray]) -> Tensor:
        return padded([np.append(ids.astype(np.int64), self.end)[: self.context] for ids in examples], PADDING)

    def training_batch(self, split: Any, sampler: Sampler, step: int, rows: range, augment: Augment) -> Batch:
        """A batch's pairs have about one length, so little is padding."""
        count = min(POOL, max(1, sampler.count // sampler.batch_size))
        inputs, targets = split.examples(
            _pool(split, sampler, step - step % count, count)[step % count, rows.start : rows.stop]
        )
        return inputs._replace(smoothing=augment.smoothing or 0.0), targets

    def scored(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        sources, ids, wanted = (moved(own, device) for own in (inputs.sources.clamp(min=0), inputs.ids, targets))
        loss = module(sources, ids, targets=wanted, smoothing=inputs.smoothing, **self.mask(inputs.sources, device))
        return loss, torch.empty(0)

    def is_input(self, name: str) -> bool:
        return is_text(name) or is_table(name) or f".{self.source.lower()}." in f"{name.lower()}."

    def is_path(self, value: str) -> bool:
        return False  # or a server's visitor could have it read its files

    def inputs_in(self, file: Path, reading: Reading) -> Iterator[Input]:
        """Each line of a text file, the empty ones too; or each row of a table."""
        if not file.exists():
            raise FileNotFoundError(
                f"{file} does not exist; to translate a text itself, put --text before it, or in Python use a list"
            )
        if is_table(file.name, any_json=True):
            rows = read_columns(file, reading, [reading.options.text_column or self.source])
            yield from (
                ({"file": str(file), "index": row, "text": text}, self.prepare("", text))
                for row, ((text,), _) in enumerate(rows)
            )
            return
        for line, text in enumerate(lines_of(file, reading), 1):
            yield {"file": str(file), "line": line, "text": text}, self.prepare("", text)

    def inputs_of(self, name: str, value: Any) -> Iterator[Input]:
        if not isinstance(value, str):
            raise ValueError(f"{name} is {type(value).__name__}, expected a text")
        yield {"text": (text := as_read(value).strip())}, self.prepare(name, text)

    def answers(self, model: Any, examples: Sequence[Any], device: torch.device, top: int) -> list[Any]:
        """An empty text's translation is empty. A source or a translation that was cut is marked "truncated"."""
        answers: list[dict[str, Any]] = [{"output": ""} for _ in examples]
        waiting = sorted(
            (place for place, ids in enumerate(examples) if len(ids)), key=lambda place: -len(examples[place])
        )
        while waiting:
            count = max(1, SEARCHED // (max(1, self.beams) * min(self.context, len(examples[waiting[0]]))))
            places, waiting = waiting[:count], waiting[count:]
            sources = self.collate([examples[place] for place in places])
            options = {"beams": self.beams, "length_penalty": self.length_penalty, **self.mask(sources, device)}
            for place, ids in zip(places, model.translate(sources.clamp(min=0).to(device), **options), strict=True):
                text = self.tokenizer.decode([token for token in ids if token != self.end])
                answers[place]["output"] = " ".join(text.splitlines()).strip()
                if len(examples[place]) > self.context or ids[-1] != self.end:
                    answers[place]["truncated"] = True
        return answers

    def subject(self, file: Path | None, prompt: str | None, model: Any) -> str:
        return "the attention of an encoder-decoder is not drawn"

    def graph(self) -> Graph:
        raise ValueError("a translator searches for its answer, which ONNX cannot; use translution.predict")


@lru_cache(maxsize=2)
def _pool(split: PairSplit, sampler: Sampler, first: int, count: int) -> np.ndarray:
    """(batches, pairs): those of `count` steps from the `first`, sorted by length, and then the batches shuffled."""
    indices = np.array(sampler.indices(first, range(count * sampler.batch_size)))
    sources, targets = (np.array([len(side[index]) for index in indices]) for side in split.ids)
    order = np.lexsort((sources * (-1) ** targets, targets))  # up and down, so that neighbours are alike on both sides
    return sampler.for_batch(first).permutation(indices[order].reshape(count, -1))
