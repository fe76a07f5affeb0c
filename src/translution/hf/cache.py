"""The model's own cache, as transformers' `generate` handles one."""

from typing import Any

import torch
from torch import Tensor

from translution.models.families.generation import ModelCache


def next_logits(model: Any, ids: Tensor, mask: Tensor | None) -> Tensor:
    """Those after the last token, with no cache. Past its context, a model of fixed length reads the newest window."""
    start = 0 if model.any_length else -model.config.context
    return model(ids[:, start:], mask=None if mask is None else mask[:, start:], last_only=True)


class TranslutionCache:
    """Also holds the ids so far, from which the state is made again once the window slides."""

    is_compileable = False

    def __init__(self) -> None:
        self.ids: Tensor | None = None
        self.state: ModelCache | None = None

    @classmethod
    def of(cls, given: Any) -> "TranslutionCache":
        if given is not None and not isinstance(given, cls):
            raise TypeError(f"a Translution model makes its own cache when use_cache=True, got {type(given).__name__}")
        return given or cls()

    def feed(self, model: Any, new: Tensor, mask: Tensor | None, last_only: bool) -> Tensor:
        """The logits of the `new` ids. `mask` covers all ids so far."""
        ids, state = new if self.ids is None else torch.cat([self.ids, new], 1), self.state or model.new_cache()
        if last_only and not model.any_length and ids.shape[1] > model.config.context:
            logits, self.state = next_logits(model, ids, mask), None
        else:
            logits, self.state = model(ids[:, state.length :], mask=mask, cache=state, last_only=last_only), state
        self.ids = ids
        return logits[:, -new.shape[1] :]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self.ids is None else self.ids.shape[1]

    def reorder_cache(self, rows: Tensor) -> None:
        if self.ids is not None:
            self.ids = self.ids.index_select(0, rows := rows.to(self.ids.device))
        for layer in self.state.layers if self.state else ():
            layer.select(rows)

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.ids is not None:
            self.reorder_cache(torch.arange(len(self.ids)).repeat_interleave(repeats))
