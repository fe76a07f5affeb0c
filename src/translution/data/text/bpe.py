"""`--tokenizer bpe:N`: a byte-level BPE that is learned from the training split, and a quick way to apply it."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import BinaryIO

import numpy as np

from translution.data.cache import cached
from translution.data.files import Reading
from translution.data.text.tokenizers import END, Encoded, HuggingFace, Tokenizer
from translution.extras import require

FEWEST, MOST = 257, 2**20  # tokens. Every byte has one, and so has the end of a document.

# No token crosses one of these matches. Marks stay with their letters, as most scripts of Asia need.
_WORD = (
    r"['’](?:[sdmt]|ll|ve|re)(?!\p{L})| ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}\n*"
    r"|\s*\n|\s+(?!\S)|\s+"
)
# Where one of them ends, whatever lies further off.
_GAP = re.compile(r"(?= [^\s<])|(?<=\n)(?=\S)|(?<=[^\W\d_])(?=[,.;:!?，。、])")
_LONGEST_CARRIED = 2**16  # characters
_REMEMBERED = 2**22  # characters


def vocab_wanted(reading: Reading, family: str, size: int = 0) -> int:
    """The N of `bpe:N`, or 0 for any other tokenizer. The default follows the model and the text's `size` in bytes."""
    given, settled = reading.options.tokenizer, reading.settled
    if given is None and "tokenizer" not in settled:
        return settled["vocab_for"](family, size) if "vocab_for" in settled else 0
    if given is None or reading.binding:
        return settled.get("learned", 0)
    if not given.startswith("bpe:"):
        return settled.get("learned", 0) if "tokenizer" in settled else 0
    if not (vocab := given.removeprefix("bpe:")).isdecimal() or not FEWEST <= int(vocab) <= MOST:
        raise ValueError(f"expected a vocabulary of {FEWEST} to {MOST:,} after 'bpe:', such as bpe:4096, got {given!r}")
    if "tokenizer" in settled and settled.get("learned") != int(vocab):
        raise ValueError("the model of --init was trained with another tokenizer; leave --tokenizer out to use its own")
    return int(vocab)


def sample_size(vocab: int) -> int:
    """The bytes of text to learn from."""
    return min(2**26, max(2**21, 256 * vocab))


def learn(texts: Sequence[str], vocab: int, *, spaced: bool = False) -> Tokenizer:
    """The same for the same texts. It has fewer than `vocab` tokens where no further pair comes twice.

    A `spaced` one puts a space before each text, so that a first word has the token that it has elsewhere.
    """
    library = require("tokenizers", "text")
    parts = [part for text in texts for part in text.split(END)]

    def write(file: BinaryIO) -> None:
        inner, splitters = library.Tokenizer(library.models.BPE()), library.pre_tokenizers
        as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = splitters.Sequence([splitters.Split(library.Regex(_WORD), "isolated"), as_bytes])
        if spaced:
            inner.normalizer = library.normalizers.Prepend(" ")
        inner.decoder = library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=vocab,
            min_frequency=2,
            special_tokens=[END],
            initial_alphabet=as_bytes.alphabet(),
            show_progress=False,
        )
        inner.train_from_iterator(parts, trainer)
        file.write(inner.to_str().encode())

    stored = cached(
        hashlib.sha256(repr((_WORD, vocab, spaced, library.__version__, parts)).encode()).hexdigest(), write
    )
    return HuggingFace(stored.read_bytes(), stored)


class Words:
    """Encodes as a learned tokenizer does, but each word only the first time that it comes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._known, self._held = tokenizer, dict[str, bytes](), 0

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._joined([*map(_GAP.split, texts)])

    def encode_whole(self, pieces: Iterator[str]) -> Iterator[Encoded]:
        carried, sizes = [""], self.tokenizer.sizes
        assert sizes is not None
        for piece in chain(pieces, [None]):
            words = _GAP.split("".join([*carried, piece or ""]))
            kept = len(words) - (piece is not None and len(words[-1]) < _LONGEST_CARRIED)
            (ids,), carried = self._joined([words[:kept]]), words[kept:]
            yield Encoded(ids, sizes[ids])

    def _joined(self, texts: Sequence[Sequence[str]]) -> list[np.ndarray]:
        if self._held > _REMEMBERED:
            self._known, self._held = {}, 0
        new = [*{*chain(*texts)}.difference(self._known)]
        self._known.update(zip(new, (ids.tobytes() for ids in self.tokenizer.encode_each(new)), strict=True))
        self._held += sum(map(len, new))
        return [np.frombuffer(b"".join(map(self._known.__getitem__, words)), self.tokenizer.dtype) for words in texts]
