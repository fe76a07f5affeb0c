"""What a comparison can be told, beyond the options of training. Imports no torch."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args

from translution.checks import flag, integer, one_of
from translution.training.options import Recipe, TrainOptions
from translution.training.planning.rules import with_recipe

MAX_SEEDS = 1000

Match = Literal["steps", "parameters", "time"]


@dataclass(frozen=True, kw_only=True)
class Design:
    """What is compared, and on which terms."""

    mixers: tuple[str, ...] = ()
    """The mixers, or all for every one that suits the task. With --study, the names of the entries to run.
    With neither: depthwise and attention:position=rope (for points, translution and attention), with --match time."""
    seeds: int = 3
    """Runs of each mixer, with the seeds from --seed upward."""
    rates: tuple[float, ...] = ()
    """Learning rates to try for each mixer with the first seed. The best on validation data is kept. Unset: --lr."""
    search_share: float = 1.0
    """The share of the steps that each of those trials takes."""
    match: Match = "steps"
    """What the others share with the first mixer: steps alone, parameters too (by their width), or time instead."""
    study: str | None = None
    """A TOML file of options and entries. Flags override its options."""
    full_scale: bool = False
    """Take the study's options for full scale, which need GPUs."""

    def __post_init__(self) -> None:
        for name in ("mixers", "rates"):
            if not isinstance(getattr(self, name), list | tuple):
                raise TypeError(f"{name} must be a list, got {getattr(self, name)!r}")
        if not all(isinstance(mixer, str) for mixer in self.mixers):
            raise TypeError(f"mixers must be mixer strings, got {self.mixers!r}")
        object.__setattr__(self, "mixers", tuple(self.mixers))
        object.__setattr__(self, "rates", tuple(dict.fromkeys(Recipe(lr=rate).lr for rate in self.rates)))
        if integer("seeds", self.seeds) > MAX_SEEDS:
            raise ValueError(f"seeds is a number of runs, at most {MAX_SEEDS:,}; got {self.seeds}")
        if not isinstance(self.search_share, int | float) or not 0 < self.search_share <= 1:
            raise ValueError(f"search_share must be above 0 and at most 1, got {self.search_share!r}")
        one_of("match", self.match, get_args(Match))
        if flag("full_scale", self.full_scale) and self.study is None:
            raise ValueError("--full-scale takes its options from a --study")


@dataclass(frozen=True, kw_only=True)
class CompareOptions(TrainOptions):
    design: Design = field(default_factory=Design)

    def training(self) -> TrainOptions:
        """With no --model they are the paper's, so that the mixers alone differ."""
        return with_recipe(TrainOptions(**{option.name: getattr(self, option.name) for option in fields(TrainOptions)}))

    def overridden(self, values: dict[str, Any]) -> Self:
        """`updated`, where one way to give the length, or the rate, replaces the other."""
        return replace(self, preset=values.get("preset", self.preset)).updated(**layered({}, values, clear=True))


def layered(base: dict[str, Any], over: dict[str, Any], *, clear: bool = False) -> dict[str, Any]:
    """`base | over` without a preset, where steps replace epochs, a rate replaces rates, and the reverse."""
    values = {name: value for name, value in (base | over).items() if name != "preset"}
    for given, other, unset in (("steps", "epochs", None), ("epochs", "steps", None), ("lr", "rates", ())):
        if over.get(given) is not None and other not in over and (clear or other in values):
            values[other] = unset
    return values
