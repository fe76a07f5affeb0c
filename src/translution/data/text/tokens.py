"""What running text and labelled texts share: a tokenizer and a context."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from translution.data.decoding import pieces
from translution.data.files import Reading
from translution.data.kind import Kind, Subject, mask_of
from translution.data.options import DataOptions
from translution.data.text.tokenizers import Tokenizer

CONTEXT = 160
PADDING = -1  # in an encoder's input
DRAWN = 64  # tokens. More labels than this cannot be read.


@dataclass(frozen=True, kw_only=True)
class TokenKind(Kind):
    flags: ClassVar[tuple[str, ...]] = ("tokenizer", "context")

    tokenizer: Tokenizer
    context: int
    learned: int = 0  # the N of `bpe:N`, if the tokenizer was learned so

    def __post_init__(self) -> None:
        DataOptions(context=self.context)

    @property
    def length(self) -> str:
        return f"{self.context:,} {self.tokenizer.unit}s"

    @property
    def at_once(self) -> int:
        return max(1, 4096 // self.context)

    def adjusted(self, options: DataOptions) -> Self:
        return replace(self, context=options.context or self.context)

    def resizing(self) -> dict[str, Any]:
        return {"context": self.context}

    def mask(self, ids: Tensor, device: torch.device) -> dict[str, Tensor]:
        return mask_of(ids != PADDING, device)

    def subject(self, file: Path | None, prompt: str | None, model: Any) -> Subject | str:
        if (text := next(filter(None, pieces(file, Reading()))) if file else prompt) is None:
            return "to draw an encoder's attention, give it a text with --prompt or --input"
        if not (ids := self.tokenizer.encode(text)):
            raise ValueError(f"{file or 'the prompt'} has no tokens")
        return self.drawn(file.name if file else "the prompt", ids[: min(DRAWN, self.context)])

    @property
    def metadata(self) -> dict[str, str]:
        """What makes an exported model's ids: `bytes` for UTF-8, or the contents of a tokenizer.json."""
        return {"tokenizer": getattr(self.tokenizer, "definition", self.tokenizer.name.encode()).decode("utf-8-sig")}

    def drawn(self, name: str, ids: list[int]) -> Subject:
        return Subject(name, torch.tensor([ids]), labels=[self.tokenizer.decode([token]) for token in ids])
