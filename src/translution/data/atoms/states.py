"""Total charge and spin, as inputs of a model.

A run lists the states that it met, such as "charge=1". The first of each quantity is the usual one, and each other is
an input of 0 or 1. "charge=any" stands for a quantity of many values, which is itself the input.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from translution.checks import some

_MOST = 16  # values of one quantity


def states_of(frames: Sequence[Mapping[str, float]], earlier: Sequence[str]) -> tuple[str, ...]:
    """Those of an `earlier` run keep their places."""
    states = [*earlier]
    for quantity in ("charge", "spin"):
        usual = _word(quantity, None)
        words = sorted(
            {_word(quantity, frame.get(quantity)) for frame in frames}, key=lambda word: (word != usual, word)
        )
        if f"{quantity}=any" not in states:
            states += [usual, f"{quantity}=any"] if len(words) > _MOST else words
    return tuple(dict.fromkeys(states))


def input_states(states: Sequence[str]) -> list[str]:
    quantities = [state.partition("=")[0] for state in states]
    return [state for place, state in enumerate(states) if quantities[place] in quantities[:place]]


def encoded(name: str, frame: Mapping[str, float], states: Sequence[str]) -> np.ndarray:
    """A frame that says nothing is in the run's only state. Any state that training lacked is refused."""
    values = {}
    for quantity in ("charge", "spin"):
        known, value = [state for state in states if state.startswith(quantity)], frame.get(quantity)
        if f"{quantity}=any" in known:
            values[f"{quantity}=any"] = value or 0.0
        elif (word := _word(quantity, value)) in known:
            values[word] = 1.0
        elif known not in ([], ["spin=none"]) and (value is not None or len(known) > 1):
            given = f"has {word}" if value is not None else f"gives no {quantity}"
            raise ValueError(f"{name} {given}, but the training data has only {some(known, _MOST)}")
    return np.array([values.get(state, 0.0) for state in input_states(states)], np.float32)


def _word(quantity: str, value: float | None) -> str:
    """What has no charge is neutral. A spin of 0 or 1 could be a singlet, so none is assumed."""
    return "spin=none" if (quantity, value) == ("spin", None) else f"{quantity}={(value or 0) + 0.0:g}"
