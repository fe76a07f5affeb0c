"""Translution: attention with its own Q, K and V matrix for every relative offset.

Only the names in `__all__` are stable. They load on first use, so importing the package does not import torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from translution.hooks import when_imported

if TYPE_CHECKING:
    from translution.comparison.running import compare
    from translution.inference.calculator import ase_calculator
    from translution.inference.evaluation import evaluate
    from translution.inference.exporting import export
    from translution.inference.prediction import Predictor, predict
    from translution.interop.adapters import load_adapter, save_adapter
    from translution.interop.authors import from_authors
    from translution.interop.conversion import convert
    from translution.interop.timm_layer import timm_attention
    from translution.layers.alpha import AlphaTranslution
    from translution.layers.core.token_mixer import TokenMixer
    from translution.layers.depthwise import DepthwiseTranslution
    from translution.layers.full import Translution
    from translution.layers.point import PointTranslution
    from translution.layers.registry import create_mixer, list_mixers, register_mixer
    from translution.layers.wrappers import AsMultiheadAttention, ChannelsFirst
    from translution.models.create import create_model
    from translution.models.names import list_models
    from translution.models.resize import resize
    from translution.models.storage import load, save
    from translution.training.loop import train

__version__ = "0.1.0"

__all__ = [
    "AlphaTranslution",
    "AsMultiheadAttention",
    "ChannelsFirst",
    "DepthwiseTranslution",
    "PointTranslution",
    "Predictor",
    "TokenMixer",
    "Translution",
    "ase_calculator",
    "compare",
    "convert",
    "create_mixer",
    "create_model",
    "evaluate",
    "export",
    "from_authors",
    "list_mixers",
    "list_models",
    "load",
    "load_adapter",
    "predict",
    "register_mixer",
    "resize",
    "save",
    "save_adapter",
    "timm_attention",
    "train",
]

_HOMES = {
    "AlphaTranslution": "layers.alpha",
    "AsMultiheadAttention": "layers.wrappers",
    "ChannelsFirst": "layers.wrappers",
    "DepthwiseTranslution": "layers.depthwise",
    "PointTranslution": "layers.point",
    "Predictor": "inference.prediction",
    "TokenMixer": "layers.core.token_mixer",
    "Translution": "layers.full",
    "ase_calculator": "inference.calculator",
    "compare": "comparison.running",
    "convert": "interop.conversion",
    "create_mixer": "layers.registry",
    "create_model": "models.create",
    "evaluate": "inference.evaluation",
    "export": "inference.exporting",
    "from_authors": "interop.authors",
    "list_mixers": "layers.registry",
    "list_models": "models.names",
    "load": "models.storage",
    "load_adapter": "interop.adapters",
    "predict": "inference.prediction",
    "register_mixer": "layers.registry",
    "resize": "models.resize",
    "save": "models.storage",
    "save_adapter": "interop.adapters",
    "timm_attention": "interop.timm_layer",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'translution' has no attribute {name!r}")
    return getattr(import_module(f"translution.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _register_ops() -> None:
    """A saved `torch.export` program names our ops, so they must exist before any layer is asked for."""
    if "translution.geometry" not in sys.modules:  # or it is what is importing torch, and the ops cannot have it yet
        import_module("translution.ops")


when_imported("torch", _register_ops)
