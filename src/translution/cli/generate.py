"""`translution generate`."""

import sys
from dataclasses import asdict, dataclass

from tyro.conf import Positional

from translution.training.options import Backend


@dataclass(frozen=True, kw_only=True)
class Options:
    """Continue a text. Prints the prompt, then each token as it is chosen. A translator prints the translation."""

    run: Positional[str]
    """The folder that `train` wrote."""
    prompt: str = "\n"
    """The text to continue."""
    max_new_tokens: int = 200
    """How many tokens to add. A tokenizer's end-of-text token ends the text sooner."""
    temperature: float = 0.8
    """0 always takes the likeliest token; higher is more varied."""
    top_k: int | None = None
    """Draw only from this many of the likeliest tokens."""
    top_p: float | None = None
    """Draw only from the likeliest tokens that hold this share of the probability."""
    beams: int | None = None
    """For translation: the hypotheses that the search keeps. 1 is greedy. Unset: 5."""
    length_penalty: float | None = None
    """For translation: a hypothesis' log-probability is divided by its length to this power. Unset: 1."""
    seed: int = 0
    """The same seed gives the same text."""
    device: str = "auto"
    """Such as cpu, cuda or cuda:1."""
    backend: Backend = "auto"
    """The backend of the Translution layers."""


def run(options: Options) -> None:
    from translution.inference.generation import generate

    pieces = generate(**asdict(options), echo=True)
    terminal = sys.stdout.isatty()
    for piece in pieces:
        _write(piece, terminal)
    print()


def _write(text: str, terminal: bool) -> None:
    if terminal:  # a byte-level model can write anything, escape sequences included
        text = "".join("\ufffd" if (c < " " and c not in "\n\t") or "\x7f" <= c < "\xa0" else c for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
