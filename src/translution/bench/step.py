"""Whole steps as `train` takes them, loading included, beside PyTorch's best rate for a product."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from translution.bench import measure
from translution.extras import require
from translution.layers.conv import Filters
from translution.layers.core.softmax import SoftmaxMixer
from translution.models.build import build_empty
from translution.models.families.stages import Stem
from translution.ops.fused.products import has_bfloat16
from translution.training.planning.pace import Rehearsal
from translution.training.presets import from_keywords
from translution.training.setup import RunSetup, make_setup
from translution.training.speed.process import memory_kept
from translution.training.world import World

_TEXT = {"model": "gpt-a", "mixer": "depthwise", "depth": 4, "heads": 4, "batch_size": 16}
CASES: list[dict[str, Any]] = [
    _TEXT | {"dim": 128, "context": 128},
    _TEXT | {"dim": 256, "context": 256},
    {"model": "lm-a", "context": 128, "batch_size": 16},
    {"model": "vit-a", "mixer": "depthwise", "dim": 96, "depth": 4, "batch_size": 64},
    {"model": "pyramid-a", "batch_size": 128},
]
GPU_CASES = [_TEXT | {"dim": 768, "depth": 12, "heads": 12, "context": 1024}]
VOCAB = 4096


def run_steps(*, backend: str, device: torch.device, precision: str, seconds: float) -> Iterator[dict[str, Any]]:
    """A row for each case, on made-up text, or on JPEG files of 32 × 32."""
    world, products = World(device), _products(device)
    with TemporaryDirectory() as folder:
        for case in CASES + GPU_CASES * (device.type != "cpu"):
            text = "context" in case
            data = _write_text(Path(folder, "words.txt")) if text else _write_pictures(Path(folder, "pictures"))
            options = {"optimizer": "muon", "precision": precision, "backend": backend, "device": device, "steps": 1}
            setup = make_setup(data, from_keywords(**case, **options, tokenizer=f"bpe:{VOCAB}" if text else None))
            flops, config = useful_flops(setup), setup.config
            with memory_kept():
                step = Rehearsal(setup, world).step
                step(), step()  # the first ones allocate
                steps = {"step": step} | {name: product for name, (product, _) in products.items()}
                times = measure.median_seconds(steps, device, seconds)
            rate, best = max((count / times[name], name) for name, (_, count) in products.items())
            yield {
                "model": f"{case['model']}, dim {config.dim} × {config.depth}",
                "input": f"{f'context {config.grid[0]}' if text else '32 × 32'}, batch {setup.batch_size}",
                "precision": setup.options.recipe.precision,
                "seconds": times["step"],
                "tokens_per_second" if text else "images_per_second": (
                    setup.batch_size * case.get("context", 1) / times["step"]
                ),
                "useful_flops": flops,
                "best_product": best,
                "matmul_flops_per_second": rate,
                "share_of_matmul": flops / times["step"] / rate,
            }


def useful_flops(setup: RunSetup) -> float:
    """Those of the Linears, the convolutions and attention's allowed pairs, forward and backward, in one step.

    A convolution counts as its direct sum. Nothing is counted for the optimiser, the window sums, or what a kernel
    computes twice.
    """
    model, total = build_empty(setup.config).to_empty(device="cpu").init_weights(), 0.0

    def count(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal total
        if isinstance(module, nn.Linear | Filters | Stem):
            total += 2 * (2 + inputs[0].requires_grad) * output.numel() * module.weight[0].numel()
        elif isinstance(module, SoftmaxMixer):
            queries, keys = output.shape[1], inputs[0].shape[1]
            total += 12 * module.inner * queries * ((keys + 1) / 2 if module.geometry.causal else keys)

    for module in model.modules():
        module.register_forward_hook(count)
    model(setup.batches.get(0, slice(1))[0])
    return total * setup.batch_size


def _products(device: torch.device) -> Mapping[str, tuple[measure.Step, float]]:
    """PyTorch's routes, in each precision that `--precision auto` may take."""
    routes = {"float32": measure.matmul_step(device, torch.float32)}
    if has_bfloat16(device):
        routes["bfloat16"] = measure.matmul_step(device, torch.bfloat16)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        routes["float32, oneDNN"] = measure.onednn_step()
    return routes


def _write_text(path: Path) -> Path:
    random = np.random.default_rng(0)
    words = ["".join(random.choice([*"etaoinshrdlu"], random.integers(2, 9))) for _ in range(2 * VOCAB)]
    path.write_text(" ".join(random.choice(words, 200_000)), encoding="utf-8")
    return path


def _write_pictures(root: Path) -> Path:
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (500, 32, 32, 3), np.uint8)):
        (root / f"class {index % 10}").mkdir(parents=True, exist_ok=True)
        require("PIL.Image", "images").fromarray(pixels).save(root / f"class {index % 10}" / f"{index}.jpg")
    return root
