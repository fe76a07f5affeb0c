"""Predicting the next token, or masked ones."""

import math
from dataclasses import dataclass

from translution.tasks.base import Metrics, Task


@dataclass(frozen=True)
class Language(Task):
    name = "language"

    unit: str  # what is predicted, such as "byte" or "masked token"
    spells: bool = False  # whether the targets make up a text, whose bytes can be counted

    @property
    def metric_names(self) -> tuple[str, ...]:
        return ("perplexity", *["bits_per_byte"] * self.spells, "loss")

    def metrics(self, loss: float, tokens: int, size: int) -> Metrics:
        """From the mean loss of `tokens` targets, which stand for `size` bytes."""
        perplexity = math.exp(min(loss, 700))  # the largest that a float holds
        per_byte = {"bits_per_byte": loss * tokens / max(1, size) / math.log(2)} if self.spells else {}
        return {"perplexity": perplexity, **per_byte, "unit": self.unit, "tokens": tokens}
