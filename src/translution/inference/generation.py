"""Continuing a text with a run."""

import os
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any

import torch

from translution.data.decoding import as_read
from translution.runs.opening import open_run
from translution.training.world import choose_device


def generate(
    run: str | os.PathLike[str],
    prompt: str,
    *,
    max_new_tokens: int = 200,
    beams: int | None = None,
    length_penalty: float | None = None,
    echo: bool = False,
    device: str = "auto",
    backend: str = "auto",
    **sampling: Any,
) -> Iterator[str]:
    """Returns what follows `prompt` piece by piece, with `echo` after it; or its translation.

    `sampling` is passed to the model's `stream`."""
    where = choose_device(device)
    model, kind = open_run(run, device=where, backend=backend)
    kind = kind.decoding(beams=beams, length_penalty=length_penalty)
    if kind.family == "seq2seq":
        (answer,) = kind.answers(model, [ids := next(kind.inputs_of("the prompt", prompt))[1]], where, 1)
        if len(ids) > kind.context:
            raise ValueError(f"the prompt has {len(ids):,} tokens, past the run's context of {kind.length}")
        return iter([answer["output"]])
    tokenizer = kind.generator(run)
    ids = tokenizer.encode(as_read(prompt))
    if not ids and tokenizer.end is None:
        raise ValueError(f"the prompt {prompt!r} has no tokens; the model needs at least one to start from")
    steps = model.stream(torch.tensor([ids or [tokenizer.end]], device=where), max_new_tokens, **sampling)
    return chain(
        [prompt] * echo, tokenizer.stream(takewhile(lambda token: token != tokenizer.end, map(int, steps)), after=ids)
    )
