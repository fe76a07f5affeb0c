"""From a config to a model without storage, and from there to one that holds given weights."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from translution.checks import one_of
from translution.models.base import Model
from translution.models.config import ModelConfig
from translution.models.families.encoder import Encoder
from translution.models.families.gpt import GPT
from translution.models.families.points import PointModel
from translution.models.families.pyramid import Pyramid
from translution.models.families.seq2seq import ConvSeq2Seq, Seq2Seq
from translution.models.families.vit import ViT
from translution.ops import BACKENDS

FAMILIES: dict[str, Callable[..., Model]] = {
    "vit": ViT,
    "pyramid": Pyramid,
    "gpt": GPT,
    "encoder": Encoder,
    "seq2seq": Seq2Seq,
    "convs2s": ConvSeq2Seq,
    "points": PointModel,
}


def build_empty(config: ModelConfig, *, backend: str = "auto") -> Model:
    """The model on the meta device: every option checked, every shape known, nothing allocated."""
    one_of("backend", backend, BACKENDS)
    try:
        with torch.device("meta"):
            return FAMILIES[config.family](config, backend=backend)
    except RuntimeError as error:
        if "overflow" not in str(error).lower():
            raise
        raise MemoryError(f"a {config.family} of these sizes has a table of more than 2^63 bytes") from error


def check_shapes(model: Model, shapes: Mapping[str, tuple[int, ...]], source: str) -> None:
    """Raises unless `shapes` has exactly the model's keys and shapes."""
    expected = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    problems = [f"{key} is missing" for key in expected if key not in shapes]
    problems += [f"{key} is not expected" for key in shapes if key not in expected]
    problems += [
        f"{key} is {shapes[key]}, expected {shape}"
        for key, shape in expected.items()
        if shapes.get(key, shape) != shape
    ]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError(f"{source}: {'; '.join(problems[:3])}{more}")


def assemble(model: Model, state: Mapping[str, Tensor], source: str) -> Model:
    """Makes the tensors of `state` the parameters of an empty model, without copying them."""
    check_shapes(model, {key: tuple(value.shape) for key, value in state.items()}, source)
    for key, value in state.items():
        if not value.is_floating_point():
            raise ValueError(f"{source}: {key} is {value.dtype}, expected floating point")
    model.load_state_dict(state, assign=True)
    return model
