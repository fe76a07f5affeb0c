"""Optional dependencies."""

from importlib import import_module
from types import ModuleType

_EXTRAS = {
    "images": "pillow torchvision",
    "text": "'tokenizers<1'",
    "atoms": "ase vesin",
    "parquet": "pyarrow",
    "onnx": "onnx onnxscript onnxruntime",
    "plots": "matplotlib",
    "transformers": "'transformers>=5.27,<6'",
    "demo": "mlxtend matplotlib",
}


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}; install the {extra} extra: pip install {_EXTRAS[extra]}") from error
