"""Everything that decides a model's shape and function, checked and with no default left open."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from translution import checks
from translution.checks import one_of
from translution.layers.registry import MIXERS, resolve
from translution.layers.spec import MAX_BLOCKS, MixerSpec, format_value

MAX_SIZE = 2**24
POSITIONS = ("auto", "learned", "none")
NORMS = ("own", "pre", "post")
BLOCKS = ("paper", "lean")
STEMS = ("patch", "linear", "polyphase", "polyphase-conv")
# Options that the format's first release lacks. They are stored only where they differ from these values.
_NEWER = {"block": "paper", "ngrams": 0, "states": 0, "core": [], "nuclei": [], "unit": 1.0}


def bounded_integer(name: str, value: Any, *, least: int = 1, most: int = MAX_SIZE) -> int:
    """`value` as an int, if it is a whole number within the bounds."""
    if checks.integer(name, value, least) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")
    return int(value)


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """One size for each of `rank` axes, from one size for all or a sequence."""
    sizes = value if has_axes(value) else [value] * rank
    if len(sizes) != rank:
        raise ValueError(f"{name} must be one size or {rank}, one per axis; got {value!r}")
    return tuple(bounded_integer(name, size) for size in sizes)


def has_axes(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What every family has. In a built model's config, nothing is "auto"."""

    family: ClassVar[str]

    dim: int
    heads: int
    head_dim: int
    mlp_dim: int
    dropout: float
    positions: str
    norm: str = "own"
    block: str = "paper"
    mixers: tuple[MixerSpec, ...]

    def __post_init__(self) -> None:
        self._require_integers("dim", "heads", "head_dim", "mlp_dim")
        bounded_integer("depth", self.depth, most=MAX_BLOCKS)
        one_of("positions", self.positions, POSITIONS)
        one_of("norm", self.norm, NORMS)
        one_of("block", self.block, BLOCKS)
        object.__setattr__(self, "dropout", checks.probability("dropout", self.dropout))

    def _require_integers(self, *names: str) -> None:
        for name in names:
            object.__setattr__(self, name, bounded_integer(name, getattr(self, name)))

    @property
    def depth(self) -> int:
        return len(self.mixers)

    @property
    def grid(self) -> tuple[int, ...]:
        """The token grid that the mixers are built for."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The config as JSON holds it. A backend is a choice of the machine, so it is left out."""
        values = {field.name: _plain(getattr(self, field.name)) for field in fields(self) if field.name != "mixers"}
        values = {key: value for key, value in values.items() if (key, value) not in _NEWER.items()}
        return {"family": self.family, **values, "mixers": [*map(_stored, self.mixers)]}


def _stored(spec: MixerSpec) -> dict[str, Any]:
    """Options that the format's first release lacks are left out while unset, so that it can read such a model."""
    newer = ("kv_heads", "taps") if spec.name == "attention" else ("kv_heads",)
    kept = {
        key: value for key, value in spec.options.items() if key != "backend" and not (key in newer and value is None)
    }
    return {"name": spec.name, **{key: _plain(value) for key, value in kept.items()}}


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


@dataclass(frozen=True, kw_only=True)
class ViTConfig(ModelConfig):
    family: ClassVar[str] = "vit"

    image_size: tuple[int, ...]
    patch_size: tuple[int, ...]
    channels: int
    classes: int
    stem: str
    pool: str = "class"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_integers("channels", "classes")
        one_of("stem", self.stem, STEMS)
        one_of("pool", self.pool, ("auto", "class", "mean"))
        if self.pool == "auto":
            wanted = all(MIXERS[spec.name].wants_class_token for spec in self.mixers)
            object.__setattr__(self, "pool", "class" if wanted else "mean")
        rank = next((len(sizes) for sizes in (self.image_size, self.patch_size) if has_axes(sizes)), 2)
        if not 1 <= rank <= 3:
            raise ValueError(f"a ViT takes 1 to 3 axes, got image_size {self.image_size}, patch_size {self.patch_size}")
        for name in ("image_size", "patch_size"):
            object.__setattr__(self, name, per_axis(name, getattr(self, name), rank))
        self.grid_of(self.image_size)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.grid_of(self.image_size)

    def grid_of(self, image_size: Sequence[int]) -> tuple[int, ...]:
        """The grid of patches in an image of this size."""
        axes = list(zip(image_size, self.patch_size, strict=True))
        if any(size % patch or size < patch for size, patch in axes):
            nearest = [max(1, round(size / patch)) * patch for size, patch in axes]
            raise ValueError(
                f"image size {format_value(list(image_size))} is not a multiple of the patch size "
                f"{format_value(self.patch_size)}; {format_value(nearest)} would be"
            )
        return tuple(size // patch for size, patch in axes)


@dataclass(frozen=True, kw_only=True)
class PyramidConfig(ModelConfig):
    """`dim` is the width of the last stage, and the `mixers` are the blocks of the last two."""

    family: ClassVar[str] = "pyramid"

    image_size: tuple[int, ...]
    channels: int
    classes: int
    stride: int  # of the stem. It and `stages` follow from the size if they are given as None.
    stages: int
    downsample: str  # whether a stage pools "before" or "after" its first convolution. It too may be given as None.
    pool: str
    views: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_integers("channels", "classes")
        one_of("pool", self.pool, ("both", "mean", "max", "none"))
        one_of("positions", self.positions, ("auto", "none"))
        one_of("norm", self.norm, ("own",))
        if not 1 <= (rank := len(self.image_size) if has_axes(self.image_size) else 2) <= 3:
            raise ValueError(f"a pyramid takes 1 to 3 axes, got image_size {self.image_size}")
        object.__setattr__(self, "image_size", per_axis("image_size", self.image_size, rank))
        side = math.prod(self.image_size) ** (1 / rank)
        stride = (
            self.stride
            if self.stride is not None
            else 1
            if side < 20
            else 2
            if side < 100 * (1 + (self.pool == "none"))
            else 4
        )
        object.__setattr__(self, "stride", bounded_integer("stride", stride, most=16))
        stages = self.stages if self.stages is not None else min(6, max(2, int(math.log2(max(1, side / stride / 1.7)))))
        object.__setattr__(self, "stages", bounded_integer("stages", stages, least=2, most=12))
        if self.downsample is None:  # the dearer way pays once a classifier of small photos nears its data's limit
            late = self.dim > 128 and (rank, stride) == (2, 2) and self.pool != "none"
            object.__setattr__(self, "downsample", "after" if late else "before")
        one_of("downsample", self.downsample, ("before", "after"))
        object.__setattr__(self, "views", bounded_integer("views", self.views, most=2))

    @property
    def grid(self) -> tuple[int, ...]:
        return self.grids[-1]

    @property
    def grids(self) -> list[tuple[int, ...]]:
        """Each stage's map."""
        return [tuple(-(-side // (self.stride << stage)) for side in self.image_size) for stage in range(self.stages)]

    @property
    def widths(self) -> list[int]:
        """Each stage is half as wide as the next, down to 16. Masks need wider fine maps, so theirs grow evenly."""
        if self.pool == "none":
            shares = (0.25 + 0.75 * stage / (self.stages - 1) for stage in range(self.stages))
            return [min(self.dim, 16 * math.ceil(self.dim * share / 16)) for share in shares]
        first, *halved = (8 * math.ceil(self.dim / 2**back / 8) for back in range(self.stages - 1, 0, -1))
        if self.downsample == "after":  # the next stage's wide convolution then runs on this largest map too
            first = min(first, max(32, first // 16 * 8))
        return [*(min(self.dim, max(16, width)) for width in (first, *halved)), self.dim]

    @property
    def plan(self) -> list[tuple[MixerSpec, ...]]:
        """The blocks of each stage. An early one has a convolution for every three mixers, and at least one."""
        early, half = (MixerSpec("conv", {}),) * max(1, self.depth // 3), self.depth // 2
        return [*[early] * (self.stages - 2), self.mixers[:half], self.mixers[half:]]


@dataclass(frozen=True, kw_only=True)
class TextConfig(ModelConfig):
    context: int
    vocab: int
    ngrams: int = 0  # rows of the hashed table

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_integers("context", "vocab")
        object.__setattr__(self, "ngrams", bounded_integer("ngrams", self.ngrams, least=0))

    @property
    def grid(self) -> tuple[int, ...]:
        return (self.context,)


@dataclass(frozen=True, kw_only=True)
class GPTConfig(TextConfig):
    family: ClassVar[str] = "gpt"


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(TextConfig):
    """The first half of the `mixers` are the encoder's."""

    family: ClassVar[str] = "seq2seq"


@dataclass(frozen=True, kw_only=True)
class ConvS2SConfig(Seq2SeqConfig):
    family: ClassVar[str] = "convs2s"


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(TextConfig):
    family: ClassVar[str] = "encoder"

    classes: int | None  # None to predict tokens, and 0 for the pooled features
    pool: str
    segments: int
    projected: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes is not None:
            object.__setattr__(self, "classes", bounded_integer("classes", self.classes, least=0))
        object.__setattr__(self, "segments", bounded_integer("segments", self.segments, least=0))
        one_of("pool", self.pool, ("mean", "first"))
        checks.flag("projected", self.projected)


@dataclass(frozen=True, kw_only=True)
class PointConfig(ModelConfig):
    family: ClassVar[str] = "points"

    channels: int  # elements, or features of a point
    classes: int
    cutoff: float
    axes: int
    symmetry: str
    pool: str
    states: int = 0  # inputs that belong to a whole example, such as its charge
    core: tuple[float, ...] = ()  # for every two elements, the distance in Å within which their nuclei repel
    nuclei: tuple[int, ...] = ()  # then each element's atomic number
    unit: float = 1.0  # and the output's unit, in eV

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_integers("channels", "classes")
        one_of("pool", self.pool, ("sum", "mean"))
        object.__setattr__(self, "states", bounded_integer("states", self.states, least=0))
        object.__setattr__(self, "core", tuple(map(float, self.core)))
        object.__setattr__(self, "nuclei", tuple(map(int, self.nuclei)))
        if self.core and ((len(self.core), len(self.nuclei)) != (self.channels**2, self.channels) or not self.unit > 0):
            raise ValueError("core needs a radius for every two elements, their nuclei, and a positive unit")
        one_of("positions", self.positions, ("auto", "none"))

    @property
    def grid(self) -> tuple[int, ...]:
        return (1,)  # the fewest points, as they lie on no grid


CONFIGS: dict[str, type[ModelConfig]] = {
    config.family: config
    for config in (ViTConfig, PyramidConfig, GPTConfig, EncoderConfig, Seq2SeqConfig, ConvS2SConfig, PointConfig)
}


def config_from_dict(values: Mapping[str, Any]) -> ModelConfig:
    """The inverse of `ModelConfig.to_dict`."""
    options = dict(values)
    family = options.pop("family", None)
    one_of("family", family, list(CONFIGS))
    expected = {field.name for field in fields(CONFIGS[family])}
    for problem, keys in (
        ("missing", expected - options.keys() - _NEWER.keys()),
        ("unknown", options.keys() - expected),
    ):
        if keys:
            raise ValueError(f"{problem} option(s) for a {family}: {', '.join(sorted(keys))}")
    mixers = options.pop("mixers")
    if not isinstance(mixers, list) or not all(isinstance(mixer, dict) and "name" in mixer for mixer in mixers):
        raise ValueError('mixers must be a list of objects, each with a "name"')
    specs = (MixerSpec(mixer["name"], {k: v for k, v in mixer.items() if k != "name"}) for mixer in mixers)
    return CONFIGS[family](**options, mixers=tuple(map(resolve, specs)))
