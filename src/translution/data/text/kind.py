"""Running text: the next token for a GPT, or masked spans for an encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from translution.data.files import Reading
from translution.data.kind import Batch, Graph, Subject, moved
from translution.data.options import Augment, Documents
from translution.data.sampling import Sampler
from translution.data.text.bpe import learn, sample_size, vocab_wanted
from translution.data.text.corpus import BINS, TEXTS, Corpus
from translution.data.text.learned import LearnedSplit
from translution.data.text.tokenizers import tokenizer_in
from translution.data.text.tokens import CONTEXT, DRAWN, PADDING, TokenKind
from translution.data.text.windows import TextSplit
from translution.tasks.base import IGNORED
from translution.tasks.language import Language

MASKED_SHARE, MEAN_SPAN = 0.15, 3  # as in T5


@dataclass(frozen=True, kw_only=True)
class Text(TokenKind):
    name, holds, family = "text", "text", "gpt"
    flags = (*TokenKind.flags, "documents")
    readers, batch_size, causal = (BINS, TEXTS), 16, True

    encoding: str | None = None
    in_pieces: bool = False  # whether the tokenizer meets a file in pieces, which adds tokens at their edges
    documents: Documents = "apart"

    @classmethod
    def takes(cls, source: Any) -> bool:
        return isinstance(source, Corpus)

    @classmethod
    def splits(cls, sources: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
        splits = {name: (LearnedSplit if corpus.for_bpe else TextSplit)(corpus) for name, corpus in sources.items()}
        if reading.options.task not in (None, "language"):
            raise ValueError(
                f"--task {reading.options.task} does not apply to {next(iter(splits.values())).name}, which was taken "
                "for text; labelled texts go in a table, and train an encoder"
            )
        return splits

    @classmethod
    def fit(cls, splits: Mapping[str, Any], reading: Reading, earlier: Self | None) -> Self:
        train = splits["train"]
        tokenizer = train.corpus.tokenizer
        if learned := train.corpus.for_bpe and vocab_wanted(reading, cls.family, train.tokens):
            tokenizer = tokenizer_in(reading) or learn(train.sample(sample_size(learned)), learned)
        return cls(
            tokenizer=tokenizer,
            learned=int(learned),
            context=reading.get("context", CONTEXT),
            skip_bad=reading.options.skip_bad,
            encoding=reading.get("encoding"),
            in_pieces=reading.get("in_pieces", False),
            documents=reading.get("documents", "apart"),
        )

    @property
    def task(self) -> Language:
        return Language(
            "masked " * (not self.causal) + self.tokenizer.unit, self.causal and self.tokenizer.sizes is not None
        )

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab}

    def model_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if "pool" in given and self.causal:
            raise ValueError("--pool is for a ViT or an encoder, but the model is a GPT")
        return super().model_defaults(given)

    def summary(self, train: Any) -> list[str]:
        task = f"task: language modelling, which predicts {'the next' if self.causal else 'each'} {self.task.unit}"
        return [task, f"input: windows of {self.length}"]

    def check_training(self, split: Any, augment: Augment) -> None:
        super().check_training(split, augment)
        if split.trainable <= self.context:
            raise ValueError(
                f"{split.name} is too short: it has {split.trainable:,} {self.tokenizer.unit}s to train on, and a "
                f"context of {self.context} takes {self.context + 1}; lower --context"
            )

    def training_batch(self, split: Any, sampler: Sampler, step: int, rows: range, augment: Augment) -> Batch:
        return split.drawn(sampler, step, rows)

    def pairs(self, ids: np.ndarray, starts: Sequence[int], begins: np.ndarray) -> Batch:
        """Inputs and targets from windows of one token more than the context, and where a document `begins`.

        If a window holds several, the inputs have a last axis for each token's id and its document's number.
        """
        inputs = ids[:, :-1].clip(0)
        if self.documents == "apart" and begins[:, 1:-1].any():
            inputs = np.stack([inputs, begins[:, :-1].cumsum(1)], 2)
        return torch.from_numpy(inputs), torch.from_numpy(ids[:, 1:].copy())

    def fed(self, module: nn.Module, inputs: Tensor, device: torch.device) -> tuple[Tensor, dict[str, Tensor]]:
        """The ids on the device, and the model's keyword for their documents if it takes one."""
        if (inputs := moved(inputs, device)).ndim == 2:
            return inputs, {}
        ids, documents = inputs.movedim(2, 0).contiguous()
        takes = getattr(getattr(module, "module", module), "takes_documents", False)
        return ids, {"documents": documents} if takes else {}

    def outputs(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> Batch:
        ids, documents = self.fed(module, inputs, device)
        return module(ids, **documents), moved(targets, device)

    def scored(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """A GPT gives the loss itself, with no logits."""
        if not self.causal:
            return super().scored(module, inputs, targets, device)
        ids, documents = self.fed(module, inputs, device)
        return module(ids, targets=moved(targets, device), **documents), torch.empty(0)

    def generator(self, run: object) -> Any:
        return self.tokenizer

    def predictor(self, run: object) -> Any:
        raise ValueError(f"{run} is a language model, which classifies nothing; use `translution generate`")

    def subject(self, file: Path | None, prompt: str | None, model: Any) -> Subject | str:
        if file or prompt is not None or model is None or not self.causal:
            return super().subject(file, prompt, model)
        first = torch.tensor([[ord("\n") if self.tokenizer.unit == "byte" else self.tokenizer.end or 0]])
        ids = model.generate(first, min(DRAWN, self.context), temperature=0.8, seed=0)[0, 1:].tolist()
        return self.drawn("a sample of the model's own text", ids)

    def graph(self) -> Graph:
        meaning = "(batch, context) token ids; any ids may pad the end, as no position sees a later one"
        return Graph("ids", meaning, torch.randint(self.tokenizer.vocab, (5, self.context)), self.metadata)


@dataclass(frozen=True, kw_only=True)
class MaskedText(Text):
    """The mask's id follows the tokenizer's last."""

    name, family, causal = "masked", "encoder", False

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab + 1, "classes": None}

    def pairs(self, ids: np.ndarray, starts: Sequence[int], begins: np.ndarray) -> Batch:
        ids = ids[:, :-1]
        hidden = np.stack([masked_spans(row != IGNORED, start) for row, start in zip(ids, starts, strict=True)])
        inputs = np.where(hidden, self.tokenizer.vocab, ids.clip(PADDING))
        return torch.from_numpy(inputs), torch.from_numpy(np.where(hidden, ids, IGNORED))

    def outputs(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> Batch:
        """No logits are computed for the tokens that were left unmasked."""
        only = targets != IGNORED
        return module(moved(inputs, device), only=only.to(device), **self.mask(inputs, device)), targets[only].to(
            device
        )

    def generator(self, run: object) -> Any:
        raise ValueError(f"{run} is an encoder that only fills in masked text; fine-tune it with `train --init`")

    predictor = generator

    def graph(self) -> Graph:
        return self.generator("the run")


def masked_spans(present: np.ndarray, seed: int) -> np.ndarray:
    """Which of a window's tokens to hide: `MASKED_SHARE` of them, in spans that do not touch."""
    random, tokens = np.random.RandomState(seed % 2**32), int(present.sum())
    count = max(1, round(MASKED_SHARE * tokens))
    spans = max(1, round(count / MEAN_SPAN))
    breaks = np.sort(random.permutation(count - 1)[: spans - 1] + 1)  # where, among the hidden, a new span begins
    shown_before = np.sort(random.permutation(tokens - count + 1)[:spans])
    hidden = np.zeros(len(present), bool)
    hidden[np.arange(count) + shown_before[np.searchsorted(breaks, np.arange(count), "right")]] = True
    return hidden
