"""The task that labels call for. Where they could call for two, the error names `--task`."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from translution.tasks.base import LabelledTask, Task
from translution.tasks.classification import Classification
from translution.tasks.labels import Labels, is_list, label_key, parts
from translution.tasks.multilabel import MultiLabel
from translution.tasks.numbers import is_number, is_quantity
from translution.tasks.regression import Regression

TASKS: dict[str, type[LabelledTask]] = {task.name: task for task in (Classification, MultiLabel, Regression)}
QUANTITIES = ("score", "rating", "price", "value", "age", "amount", "count", "cost")  # as names of columns
WITHHELD = ("", "-1", "?", "-", "na", "n/a", "none", "unknown")  # in place of a label

_FEW = 10  # values, which are classes under any name
_FRACTION = re.compile(r"\d+[.,]\d+")


def is_unlabelled(labels: Labels, task: LabelledTask) -> bool:
    """Whether every label is one mark for "withheld", as in a competition's test split."""
    first = labels.values.flat[0]
    if not ((labels.values == first) | (labels.values != labels.values)).all():
        return False
    mark = label_key(str(first) if labels.words is None else labels.words[first])
    return mark in WITHHELD and mark not in map(label_key, task.outputs)


def choose_task(labels: Labels, asked: str | None, earlier: Task | None, notes: list[str]) -> LabelledTask:
    """`earlier`, the task of the run that this one starts from, if it covers the labels; or else a new one."""
    return _kept(labels, asked, earlier) or suggested_task(labels, asked).of(labels, notes)


def task_name(labels: Labels, asked: str | None, earlier: Task | None) -> str:
    """That of `choose_task`, for labels of which some may be missing."""
    filled = labels.select(np.array([*map(bool, labels.words)])[labels.values].all(1)) if labels.words else labels
    return (_kept(filled, asked, earlier) or suggested_task(labels, asked)).name


def _kept(labels: Labels, asked: str | None, earlier: Task | None) -> LabelledTask | None:
    if not isinstance(earlier, LabelledTask) or (asked or labels.task) not in (None, earlier.name):
        return None
    return earlier if len(labels) and earlier.covers(labels) else None


def suggested_task(labels: Labels, asked: str | None) -> type[LabelledTask]:
    if asked == "language":
        raise ValueError(f"--task language does not apply to {labels.name}, which is no text")
    if asked == "translation":
        raise ValueError(f"--task translation does not apply to {labels.name} under this model")
    if asked == "segmentation":
        raise ValueError(f"--task segmentation takes a folder with images and masks, which {labels.name} is not")
    if asked := asked or labels.task:
        return TASKS[asked]
    if labels.width > 1:
        filled = labels.values != labels.words.index("") if labels.words and "" in labels.words else None
        flags = (labels if filled is None else labels.select(filled.all(1))).flags()
        return Regression if flags is None else Classification if (flags.sum(1) == 1).all() else MultiLabel
    if labels.words is None and labels.values.dtype.kind == "f" and (labels.numbers() % 1 != 0).any():
        return Regression
    words = [word for word in labels.single()[0] if word]
    rare = 2 * len(words) > len(labels) and (len(words) > 2 * _FEW or len(words) == len(labels))
    numbers = {word for word in words if is_number(word)}
    if 2 * len(numbers) > len(words):
        if marks := [
            word for word in words if word not in numbers and label_key(word) in (*WITHHELD, "inf", "infinity")
        ]:
            raise ValueError(
                f"{labels.name} has the label {marks[0]!r} among numbers; empty that cell and add --skip-bad, or add "
                "--task classification if it is a class"
            )
        return _numeric(labels, numbers, rare)
    if len(words) > _FEW and all(map(is_quantity, words)) and any(map(_FRACTION.search, words)):
        return Regression
    if all(map(is_list, words)) or _joined(labels.name, words):
        return MultiLabel
    if rare and (len(words) > 2 * _FEW or any(" " in word for word in words)):
        raise ValueError(
            f"nearly every label in {labels.name} is a text of its own, such as {words[0][:40]!r}. To translate, name "
            "the columns with --source and --target; if these are classes, add --task classification"
        )
    if len(words) > _FEW and len(units := {_FRACTION.sub("0", word, 1) for word in words}) <= 1 + len(words) // 4:
        raise ValueError(
            f"{labels.name} has labels such as {min(words, key=units.__contains__)!r}; for regression write bare "
            "numbers, or else add --task classification"
        )
    return Classification


def _numeric(labels: Labels, numbers: Collection[str], rare: bool) -> type[LabelledTask]:
    fractional = any(re.search(r"[.,]\d*[1-9]|[eE]-", number) for number in numbers)
    name = re.split(r"[\W_]+", "".join(labels.columns))[-1].removesuffix("s")
    if (fractional and len(numbers) > 2) or (name in QUANTITIES and len(numbers) > _FEW):
        return Regression
    if rare and len(numbers) > 2 * _FEW:
        raise ValueError(
            f"{labels.name} has {len(numbers):,} different whole numbers among {len(labels):,} labels; say which they "
            "are with --task regression or --task classification"
        )
    return Classification


def _joined(name: str, words: Sequence[str]) -> bool:
    """Whether the labels join several classes with | or ;. Other marks also stand inside the names of classes."""
    alone = set(map(label_key, words))
    for mark in "|;,+/ ":
        split = {word: found for word in words if len(found := {*map(label_key, parts(word, mark))}) > 1}
        if not split:
            continue
        uses = Counter(part for found in split.values() for part in found) + Counter(alone)
        recurring = sum(uses[part] > 1 for found in split.values() for part in found)
        if mark in "|;" and 2 * recurring >= sum(map(len, split.values())):
            return True
        combined = [word for word, found in split.items() if found <= alone] or [*split] * (mark == "|")
        if len(combined) > (mark in "/ "):
            raise ValueError(
                f"{name} has the label {combined[0][:60]!r}, which could be one class or several; say which with "
                "--task classification or --task multilabel"
            )
    return False
