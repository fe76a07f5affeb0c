"""Text to ids and back: as bytes, through a Hugging Face tokenizer, or as the ids themselves."""

import codecs
import hashlib
import io
import pickle
import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from translution.data.files import Reading, ending
from translution.extras import require

GPT2 = "openai-community/gpt2"
END = "<|endoftext|>"
_END_TOKENS = (END, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_MAX_META_BYTES = 2**24
_PIECES_AT_ONCE, _WINDOWS_AT_ONCE = 16, 8
_WINDOW, _MARGIN = 2**15, 2**10  # characters
_Window = tuple[str, int, int]  # a text, and where its own part begins and ends


class Encoded(NamedTuple):
    ids: np.ndarray
    sizes: np.ndarray | None = None  # the bytes of the text that each stands for, unless `Tokenizer.sizes` says it


class Tokenizer(ABC):
    name: str  # tells tokenizers apart, in the cache and in a run
    vocab: int
    unit = "token"
    end: int | None = None  # the id that ends a document

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def dtype(self) -> np.dtype:
        """The narrowest type that holds every id."""
        return np.min_scalar_type(self.vocab - 1).newbyteorder("<")

    @cached_property
    def sizes(self) -> np.ndarray | None:
        """The bytes of UTF-8 that each id spells, if ids spell any."""
        return None

    def begins(self, ids: np.ndarray) -> np.ndarray:
        """Where, in rows of ids, a document begins. The token that ends one is the first that the next reads."""
        return ids == (-1 if self.end is None else self.end)

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode_pieces(self, pieces: Sequence[str]) -> np.ndarray:
        """The ids of consecutive pieces of a corpus, joined."""
        return np.array(self.encode("".join(pieces)), self.dtype)

    def encode_apart(self, pieces: Iterator[str]) -> Iterator[Encoded]:
        """The ids of a text that comes in pieces, each of them encoded on its own."""
        while batch := list(islice(pieces, _PIECES_AT_ONCE)):
            yield Encoded(self.encode_pieces(batch))

    def encode_whole(self, pieces: Iterator[str]) -> Iterator[Encoded]:
        """The ids that the pieces would have as one text."""
        return self.encode_apart(pieces)

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode_pieces([text]) for text in texts]

    @abstractmethod
    def stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that `ids` add to the prompt `after`, as soon as its characters are whole."""


class Bytes(Tokenizer):
    name, vocab, unit = "bytes", 256, "byte"

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.ones(self.vocab, np.int64)

    def begins(self, ids: np.ndarray) -> np.ndarray:
        found = np.zeros(ids.shape, bool)
        for row, own in zip(found, ids.astype(np.uint8), strict=True):
            row[[marker.end() - 1 for marker in re.finditer(re.escape(END).encode(), own.tobytes())]] = True
        return found

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(list(ids)).decode(errors="replace")

    def encode_pieces(self, pieces: Sequence[str]) -> np.ndarray:
        return np.frombuffer("".join(pieces).encode(), np.uint8)

    def stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        return codecs.iterdecode((bytes([token]) for token in ids), "utf-8", errors="replace")


class Ids(Tokenizer):
    """For token files whose tokenizer is not at hand. Its text is the ids, separated by spaces."""

    def __init__(self, name: str) -> None:
        size = name.removeprefix("ids:")
        if not size.isdecimal() or not 2 <= int(size) <= 2**32:
            raise ValueError(f"expected a vocabulary size after 'ids:', such as ids:50257, got {name!r}")
        self.name, self.vocab = f"ids:{int(size)}", int(size)

    def encode(self, text: str) -> list[int]:
        for word in text.split():
            if not word.isdecimal() or int(word) >= self.vocab:
                raise ValueError(f"the tokenizer {self.name} reads ids from 0 to {self.vocab - 1}, got {word[:20]!r}")
        return [int(word) for word in text.split()]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        return (" " * bool(place or after) + str(token) for place, token in enumerate(ids))


class HuggingFace(Tokenizer):
    def __init__(self, definition: bytes, origin: object) -> None:
        """Takes the contents of a tokenizer.json, and where they came from for messages."""
        library = require("tokenizers", "text")
        try:
            self._inner = library.Tokenizer.from_str(definition.decode("utf-8-sig"))
        except Exception as error:  # the library raises plain Exception
            raise ValueError(f"{origin} is not a Hugging Face tokenizer.json: {error}") from error
        # Saved settings for fixed-length inputs would silently cut or pad the corpus.
        self._inner.no_truncation()
        self._inner.no_padding()
        ids = self._inner.get_vocab()
        if len(ids) < 2:
            raise ValueError(f"{origin} has a vocabulary of {len(ids)}; train the tokenizer first")
        self.definition = definition
        self.name = f"huggingface:{hashlib.sha256(definition).hexdigest()[:16]}"
        self.vocab = max(ids.values()) + 1
        # RoBERTa and Gemma hold another's end token as an ordinary word, so one that is marked as special comes first.
        self.ends = [ids[token] for token in _END_TOKENS if token in ids]
        special = {index for index, token in self._inner.get_added_tokens_decoder().items() if token.special}
        self.end = min(self.ends, key=lambda index: index not in special, default=None)

    @cached_property
    def sizes(self) -> np.ndarray:
        sizes, added = np.zeros(self.vocab, np.int64), self._inner.get_added_tokens_decoder()
        byte_level = isinstance(self._inner.decoder, require("tokenizers.decoders", "text").ByteLevel)
        for token, index in self._inner.get_vocab().items():
            if index in added or byte_level:
                sizes[index] = len(token.encode() if index in added else token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                sizes[index] = 1
            else:  # a decoder may treat the first token specially
                sizes[index] = len(self.decode([index, index]).encode()) - len(self.decode([index]).encode())
        return sizes

    def encode(self, text: str) -> list[int]:
        return self.encode_pieces([text]).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def encode_pieces(self, pieces: Sequence[str]) -> np.ndarray:
        return np.concatenate(self.encode_each(pieces))

    def stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        start, waiting = require("tokenizers.decoders", "text").DecodeStream, list[int]()
        stream = start(list(after), skip_special_tokens=False)
        for token in ids:
            waiting.append(token)
            try:
                text = stream.step(self._inner, token)
            except Exception:  # a byte that belongs to no character has changed those before it
                stream, text = start(skip_special_tokens=False), self.decode(waiting)
            if text is not None:
                yield text
                waiting.clear()
        yield from [self.decode(waiting)] * bool(waiting)

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(text.ids, self.dtype) for text in _encoded(self._inner.encode_batch_fast, texts)]

    def encode_whole(self, pieces: Iterator[str]) -> Iterator[Encoded]:
        """Encodes overlapping windows, and keeps of each the tokens that begin between its margins.

        A tokenizer treats the ends of its input specially, as by prepending a space. The margins take that.
        """
        anchor, expected = 0, None
        for (text, begin, end), encoding in self._with_encodings(_windows(pieces)):
            starts = [start for start, _ in encoding.offsets]
            if expected is not None and expected not in starts:
                # In a long run, such as of digits, tokens depend on where it is entered: enter at a token's start.
                (encoding,) = _encoded(self._inner.encode_batch, [text[anchor:]])
                starts = [anchor + start for start, _ in encoding.offsets]
            first, last = bisect_left(starts, begin), bisect_left(starts, end)
            edges = [*starts, len(text)][first : last + 1]
            yield Encoded(np.array(encoding.ids[first:last], self.dtype), _sizes(text, edges, whole=not begin))
            origin = end - _MARGIN  # of the next window
            expected = starts[last] - origin if last < len(starts) else None
            anchor = 0 if expected is None else starts[bisect_left(starts, origin)] - origin

    def _with_encodings(self, windows: Iterator[_Window]) -> Iterator[tuple[_Window, Any]]:
        """An encoding takes over 100 bytes a token, so each batch of them is freed before the next is made."""
        while batch := list(islice(windows, _WINDOWS_AT_ONCE)):
            yield from zip(batch, _encoded(self._inner.encode_batch, [text for text, _, _ in batch]), strict=True)


def _encoded(encode: Callable[..., list[Any]], texts: Sequence[str]) -> list[Any]:
    try:
        return encode(list(texts), add_special_tokens=False)
    except Exception as error:
        raise ValueError(f"the text holds something that the tokenizer cannot encode: {error}") from error


def _sizes(text: str, edges: Sequence[int], *, whole: bool) -> np.ndarray:
    """The bytes between the characters at `edges`. So what a tokenizer drops counts with the token before it."""
    firsts = np.flatnonzero(np.frombuffer(text.encode() + b" ", np.uint8) & 0xC0 != 0x80)
    return np.diff(firsts[[0, *edges[1:]] if whole else edges])


def _windows(pieces: Iterable[str]) -> Iterator[_Window]:
    """Texts that overlap by two margins."""
    text, begin = "", 0
    for piece in pieces:
        text += piece
        while len(text) > (end := begin + _WINDOW) + _MARGIN:
            yield text[: end + _MARGIN], begin, end
            text, begin = text[end - _MARGIN :], _MARGIN
    yield text, begin, len(text) + 1


def tokenizer_in(reading: Reading) -> Tokenizer | None:
    """The run's, or else the one that `--tokenizer` names, unless that is still to be learned."""
    usual, given = reading.settled.get("tokenizer"), reading.options.tokenizer
    if given is None or reading.binding or given.startswith("bpe:"):
        return usual
    if usual not in (None, named := open_tokenizer(given)):
        raise ValueError("the model of --init was trained with another tokenizer; leave --tokenizer out to use its own")
    return named


def open_tokenizer(name: str) -> Tokenizer:
    """The tokenizer that `--tokenizer` names."""
    if name == "bytes":
        return Bytes()
    if name.startswith("ids:"):
        return Ids(name)
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    if path.exists() or path.is_absolute() or ending(path) == ".json":
        return HuggingFace(path.read_bytes(), path)
    library = require("tokenizers", "text")
    try:
        definition = library.Tokenizer.from_pretrained(GPT2 if name == "gpt2" else name).to_str()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise OSError(
            f"could not get the tokenizer {name!r} from the Hugging Face Hub ({cause}); "
            "--tokenizer also takes a tokenizer.json, 'bpe:N', 'bytes', or 'ids:N' for .bin files"
        ) from error
    return HuggingFace(definition.encode(), name)


class _PlainData(pickle.Unpickler):
    """Builds numbers, strings and containers only: with no class or function to look up, a pickle can run nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is never loaded")


def character_tokenizer(path: Path) -> Tokenizer:
    """The alphabet in the meta.pkl of nanoGPT's character-level data."""
    library = require("tokenizers", "text")
    try:
        with path.open("rb") as file:
            meta: Any = _PlainData(io.BytesIO(file.read(_MAX_META_BYTES))).load()
        inner = library.Tokenizer(library.models.WordLevel(dict(meta["stoi"]), unk_token="<unknown>"))
    except Exception as error:
        raise ValueError(f"{path} is not nanoGPT's table of characters ({error}); give --tokenizer") from error
    inner.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(r"[\s\S]"), "isolated")
    inner.decoder = library.decoders.Fuse()
    return HuggingFace(inner.to_str().encode(), path)
