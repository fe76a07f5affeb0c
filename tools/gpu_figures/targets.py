"""The targets that the Triton kernels have on an H100. Each gives its figures, and whether they meet it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from translution.bench import layers, measure, step
from translution.bench.cases import Case, image
from translution.models.create import create_model

Figures = dict[str, Any]

CURVE_GAP = 0.05  # the most that two loss curves may differ in a mean over 20 steps, as a share of the first loss


class Vit(NamedTuple):
    name: str
    batch: int
    options: dict[str, Any]


class Setup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    full: Case
    alpha: Case
    wide: Case  # the large model's layer, for the sweep
    depthwise: tuple[Case, ...]
    small_model: Vit
    large_model: Vit
    curve_model: Vit
    curve_steps: int
    seconds: float  # for each timing


H100 = Setup(
    device=torch.device("cuda", 0),
    dtype=torch.bfloat16,
    full=image("translution", 14, 14, 64),
    alpha=image("alpha", 14, 14, 256),
    wide=image("translution", 14, 14, 64, dim=384, heads=6),
    depthwise=(
        image("depthwise", 14, 14, 256, dim=768, heads=12),
        Case("depthwise", (1024,), 32, causal=True, dim=768, heads=12),
        Case("depthwise", (8192,), 4, causal=True, dim=768, heads=12),
        image("depthwise", 14, 14, 256),
    ),
    small_model=Vit("vit-a", 256, {"image_size": 224, "patch_size": 16}),
    large_model=Vit("vit-c", 64, {"image_size": 224, "patch_size": 16}),
    curve_model=Vit("vit-a", 64, {"image_size": 84, "patch_size": 12, "channels": 1, "classes": 10, "depth": 2}),
    curve_steps=200,
    seconds=2.0,
)


def _layer(setup: Setup, case: Case) -> Figures:
    run = partial(layers.run_case, case, device=setup.device, dtype=setup.dtype, seconds=setup.seconds, gather=False)
    return run(backend="triton") | {"portable_seconds": run(backend="torch")["seconds"]}


def full_layer(setup: Setup) -> Figures:
    figures = _layer(setup, setup.full)
    return {"met": figures["share_of_matmul"] >= 0.25, **figures}


def alpha_layer(setup: Setup) -> Figures:
    figures = _layer(setup, setup.alpha)
    return {"met": figures["times_attention"] <= 3, **figures}


def depthwise_layer(setup: Setup) -> Figures:
    """The rows include its two rivals, which run on the same kernels."""
    rows = [
        _layer(setup._replace(seconds=setup.seconds / 4), case._replace(mixer=mixer))
        for case in setup.depthwise
        for mixer in (case.mixer, f"attention:position=rope,taps={3 + case.causal}", "attention:position=rope")
    ]
    ratios = {row["input"]: row["times_attention"] for row in rows[::3]}
    return {"met": max(ratios.values()) <= 1.4, "times_attention": ratios, "rows": rows}


class _Trainer:
    """A full ViT under autocast, with float32 weights and AdamW, on noisy copies of one pattern for each class."""

    def __init__(self, setup: Setup, vit: Vit, backend: str) -> None:
        torch.manual_seed(0)
        self.setup, self.batch = setup, vit.batch
        self.model = create_model(vit.name, mixer="translution", backend=backend, device=setup.device, **vit.options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-4, weight_decay=0.05, fused=True)
        config = self.model.config
        self.patterns = torch.randn(min(config.classes, 10), config.channels, *config.image_size, device=setup.device)

    def step(self) -> Tensor:
        labels = torch.randint(len(self.patterns), (self.batch,), device=self.setup.device)
        images = torch.randn_like(self.patterns[labels]).add_(self.patterns[labels], alpha=0.2)
        with layers.precision(self.setup.device, self.setup.dtype):
            loss = cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def _training_step(setup: Setup, vit: Vit, most_bytes: float) -> Figures:
    """The peak covers everything: weights, gradients, AdamW's state, activations and the first step's tuning."""
    figures: Figures = {"model": vit.name, "batch": vit.batch}

    def train() -> None:
        trainer = _Trainer(setup, vit, "triton")
        figures["parameters"] = sum(weight.numel() for weight in trainer.model.parameters())
        figures["first_loss"] = trainer.step().item()
        figures["seconds"] = measure.median_seconds({"step": trainer.step}, setup.device, setup.seconds)["step"]
        if not all(weight.isfinite().all() for weight in trainer.model.parameters()):
            raise RuntimeError(f"{vit.name} has weights that are not finite after a few steps")

    try:
        peak = measure.peak_bytes(train, setup.device)
    except (torch.OutOfMemoryError, MemoryError) as error:
        return {"met": False, **figures, "out_of_memory": str(error)}
    return {"met": None if peak is None else peak < most_bytes, **figures, "bytes": peak}


def loss_curves(setup: Setup) -> Figures:
    def curve(backend: str) -> Tensor:
        trainer = _Trainer(setup, setup.curve_model, backend)
        return torch.stack([trainer.step() for _ in range(setup.curve_steps)]).float()

    found, expected = curve("triton"), curve("torch")
    gap = (torch.stack([part.mean() for part in (found - expected).split(20)]).abs().max() / expected[0]).item()
    learned = bool(expected[-20:].mean() < expected[0] / 2)  # two flat curves would agree and show nothing
    curves = {"triton": found.tolist(), "torch": expected.tolist()}
    return {"met": gap <= CURVE_GAP and learned, "gap": gap, "learned": learned, **curves}


def whole_steps(setup: Setup) -> Figures:
    """The target is for the last case, of dim 768 × 12."""
    rows = [*step.run_steps(backend="auto", device=setup.device, precision="auto", seconds=setup.seconds)]
    return {"met": rows[-1]["share_of_matmul"] >= 0.4, "rows": rows}


TARGETS: dict[str, Callable[[Setup], Figures]] = {
    "full layer at 25% of matmul": full_layer,
    "alpha layer within 3 times attention": alpha_layer,
    "depthwise layer within 1.4 times attention": depthwise_layer,
    "small model under 24 GB": lambda setup: _training_step(setup, setup.small_model, 24e9),
    "large model fits": lambda setup: _training_step(setup, setup.large_model, float("inf")),
    "training follows the portable path": loss_curves,
}
