"""A column that says each row's split."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from translution.data.naming import Naming, is_split_key
from translution.data.tables.header import NAMES

_MOST_VALUES = 8
_TRUE, _FALSE = ("1", "true", "yes"), ("0", "false", "no", "")


class SplitColumn(NamedTuple):
    column: int
    splits: Mapping[str, str | None]  # by cell


def split_column(
    names: Sequence[str], cells: Mapping[int, Sequence[str]], naming: Naming, used: Collection[int | None]
) -> SplitColumn | None:
    """One of words such as `train` and `test`, or of flags under a name such as `is_valid`."""
    for column, name in enumerate(names):
        if column in used or name in NAMES["label"] or len(values := {*cells[column]}) > _MOST_VALUES:
            continue
        flags = {value: value.lower() in _TRUE for value in values if value.lower() in _TRUE + _FALSE}
        if (named := naming.inner(name.removeprefix("is "))) and len(flags) == len(values) > 1 and len(names) > 2:
            yes, no = ("train", "val") if named == "train" else (named, "train")
            return SplitColumn(column, {value: yes if flag else no for value, flag in flags.items()})
        splits = {value: naming.inner(value) for value in values}
        if (
            len(values) > 1
            and {"val", "test"} & {*splits.values()}
            and (is_split_key(name) or "train" in splits.values())
        ):
            return SplitColumn(column, splits)
    return None
