"""What a family's defaults are made of: sizes, and options that follow the length of a run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

Values = Mapping[str, Any]  # of options, by name


class Size(NamedTuple):
    options: Values
    steps: int = 0  # the fewest at which it beats the size before it
    data: int = 0  # and the fewest training examples, or tokens of running text


@dataclass(frozen=True)
class Rule:
    options: Values  # at every size
    sizes: tuple[Size, ...] = (Size({}),)  # from the quickest
    usual: int = 0  # the size of a run whose length is given in steps
    # A run with no --time stops after so many epochs, for each bit of a label; but not before so many steps.
    epochs: float = math.inf
    fewest_steps: int = 0
    by_length: Callable[[Values, int, float], Values] = lambda values, steps, epochs: {}  # what changes with them
    vocab: Callable[[int, float], int] = lambda size, seconds: 0  # of a BPE, for so many bytes of text
    settled: frozenset[str] = frozenset()  # options on which the rule has no say

    def values(self, size: Size, given: Values, steps: int = 0, epochs: float = 0) -> dict[str, Any]:
        """The defaults at one size, beside the options that are `given`, and for a length if that is known."""
        values = {**self.options, **size.options}
        values |= self.by_length(values | dict(given), steps, epochs) if steps else {}
        return {name: value for name, value in values.items() if name not in self.settled}

    def without(self, names: set[str]) -> "Rule":
        return replace(self, settled=self.settled | names)

    def at(self, dim: int, share: float = 1) -> "Rule":
        """The rule for a width that is settled, with the batch of the nearest size and a `share` of its rate."""
        near = min(self.sizes, key=lambda size: abs(math.log(size.options["dim"] / max(1, dim)))).options
        heads = max(1, dim * near["heads"] // near["dim"])
        heads = next(count for count in range(heads, 0, -1) if count == 1 or dim % (2 * count) == 0)
        own = {"heads": heads, "lr": near["lr"] * share, "mlp_dim": None}
        return replace(self, sizes=(Size({**near, **own}),), usual=0)
