"""Writing a text's translation."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from translution.extras import require
from translution.tasks.base import Metrics
from translution.tasks.language import Language

DECODED = ("bleu", "chrf")  # the metrics that need the translations themselves
# Scripts that put no space between words, by the first word of their letters' Unicode names.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def _tokenizer_for(references: Sequence[str]) -> str:
    """sacreBLEU's usual one would take a whole sentence of an unspaced script for one word, and give about 0."""
    scripts: Counter[str] = Counter()
    for letter, count in Counter("".join(references)).items():
        scripts[unicodedata.name(letter, "").partition(" ")[0]] += count * letter.isalpha()
    unspaced = sum(scripts[name] for name in _UNSPACED)
    if unspaced <= 0.25 * scripts.total():
        return "13a"
    return "zh" if scripts["CJK"] > 0.95 * unspaced else "char"


@dataclass(frozen=True)
class Translation(Language):
    name = "translation"

    @property
    def metric_names(self) -> tuple[str, ...]:
        return ("perplexity", *DECODED, "loss")

    def compared(self, outputs: Sequence[str], references: Sequence[str]) -> Metrics:
        """sacreBLEU's scores, from 0 to 100, with their signatures."""
        library, metrics = require("sacrebleu", "text"), Metrics()
        bleu = library.BLEU(force=True, tokenize=_tokenizer_for(references))
        for name, metric in zip(DECODED, (bleu, library.CHRF()), strict=True):
            metrics[name] = metric.corpus_score([*outputs], [[*references]]).score
            metrics[f"{name}_signature"] = str(metric.get_signature())
        return metrics
