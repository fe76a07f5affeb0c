"""Predicting the next token, or masked ones."""

import math
from dataclasses import dataclass

from translution.tasks.base import Metrics, Task


@dataclass(frozen=True)
class Language(Task):
    name = "language"
    metric_names = ("perplexity", "loss")

    unit: str  # what is predicted, such as "byte" or "masked token"

    def metrics(self, loss: float, tokens: int) -> Metrics:
        perplexity = math.exp(min(loss, 700))  # the largest that a float holds
        return {"perplexity": perplexity, "unit": self.unit, "tokens": tokens}
