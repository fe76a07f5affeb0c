"""Writing a text's translation."""

from collections.abc import Sequence
from dataclasses import dataclass

from translution.extras import require
from translution.tasks.base import Metrics
from translution.tasks.language import Language

DECODED = ("bleu", "chrf")  # the metrics that need the translations themselves


@dataclass(frozen=True)
class Translation(Language):
    name = "translation"

    @property
    def metric_names(self) -> tuple[str, ...]:
        return ("perplexity", *DECODED, "loss")

    def compared(self, outputs: Sequence[str], references: Sequence[str]) -> Metrics:
        """sacreBLEU's scores, from 0 to 100, with their signatures."""
        library, metrics = require("sacrebleu", "text"), Metrics()
        for name, metric in zip(DECODED, (library.BLEU(force=True), library.CHRF()), strict=True):
            metrics[name] = metric.corpus_score([*outputs], [[*references]]).score
            metrics[f"{name}_signature"] = str(metric.get_signature())
        return metrics
