"""A run's model together with its preprocessing."""

import os
from pathlib import Path
from typing import Any

import torch

from translution.models.storage import load
from translution.runs.data import load_kind


def open_run(run: str | os.PathLike[str], *, device: torch.device, backend: str = "auto") -> tuple[Any, Any]:
    model = load(run, device=device, dtype=torch.float32, backend=backend)
    kind = load_kind(Path(run).expanduser())
    for name, value in kind.model_options().items():
        if (held := getattr(model.config, name, None)) != value:
            raise ValueError(
                f"{run} holds parts of two runs: {name} is {value} in data.json, but {held} in config.json"
            )
    return model, kind
