"""From a command's arguments to its dataclass of options, through tyro."""

import difflib
import io
import re
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any, TypeVar, get_args, get_origin

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from translution.cli import UsageError

T = TypeVar("T")

_STYLE = (
    tyro.conf.OmitArgPrefixes,
    tyro.conf.DisallowNone,
    tyro.conf.HelptextFromCommentsOff,
    tyro.conf.PositionalMetavarFromFieldName,
)


def parse(kind: type[T], command: str, args: Sequence[str], *, default: T | None = None, sizes: bool = False) -> T:
    """Raises UsageError on a mistake. With `sizes`, a tuple of integers is written as one word, such as 84 or 2x4."""
    extra: dict[str, Any] = {} if default is None else {"default": default}
    if sizes:
        extra["registry"] = ConstructorRegistry()
        extra["registry"].primitive_rule(_size_rule)
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.cli(kind, prog=f"translution {command}", args=list(args), config=_STYLE, **extra)
    except SystemExit as done:
        if not done.code:
            raise
        raise UsageError(f"{_unboxed(complaint.getvalue())} (see `translution {command} --help`)") from None


def _unboxed(box: str) -> str:
    """The first panel of tyro's box, which names the mistake, as one line; with the likeliest flag if it has one."""
    rows = re.sub(r"\x1b\[[0-9;]*m", "", box).splitlines()[1:]  # after the title
    text = " ".join(word for row in rows for word in row.strip(" │╰╯").split())
    cause = next(filter(str.strip, re.split(r"[─-]{8,}|Got errors:", text)), "wrong arguments")
    typed, offered = (re.findall(r"--\w[\w-]*", own) for own in (cause, text.partition("Perhaps you meant:")[2]))
    meant = difflib.get_close_matches(typed[0], offered, n=1, cutoff=0) if typed else []
    return cause.strip(" .") + (f"; did you mean {meant[0]}?" if meant else "")


def _size_rule(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[tuple[int, ...]] | None:
    if (get_origin(info.type), get_args(info.type)) != (tuple, (int, ...)):
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="N[xN]",
        instance_from_str=lambda words: tuple(int(side) for side in re.split("[xX×,]", words[0])),
        is_instance=lambda value: isinstance(value, tuple),
        str_from_instance=lambda value: ["x".join(map(str, value))],
    )
