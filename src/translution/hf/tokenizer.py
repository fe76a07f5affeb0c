"""A run's tokenizer as one of transformers, which gives the same ids for any text."""

from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from translution.data.text.tokenizers import Bytes, HuggingFace, Tokenizer

# Tools insist on a token to end and pad with, and the 256 bytes leave no id free. No run's text holds this one.
NUL = "\0"


def as_transformers(tokenizer: Tokenizer, longest: int | None) -> Any:
    """None for ids whose tokenizer the run never had. `longest` is the most tokens that the model takes."""
    special: dict[str, Any]
    if isinstance(tokenizer, Bytes):
        inner, special = _bytes(), dict.fromkeys(("eos_token", "pad_token"), NUL)
    elif isinstance(tokenizer, HuggingFace):
        inner = tokenizers.Tokenizer.from_str(tokenizer.definition.decode("utf-8-sig"))
        inner.no_truncation()
        inner.no_padding()
        inner.post_processor = None  # the model never met the tokens that it would add
        end = None if tokenizer.end is None else inner.id_to_token(tokenizer.end)
        special = dict.fromkeys(("bos_token", "eos_token", "pad_token") if end else (), end)
    else:
        return None
    limit = {} if longest is None else {"model_max_length": longest}
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names, **special, **limit)


def _bytes() -> Any:
    """The NUL's token is spelt as itself. Any other spelling, met in a text, would be taken for it."""
    vocab = {letter if byte else NUL: byte for byte, letter in bytes_to_unicode().items()}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return inner
