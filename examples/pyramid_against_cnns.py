"""Trains a pyramid, its controls and other CNNs for the same time, and scores their accuracy or mean IoU.

    pip install ".[images,timm]"
    python examples/pyramid_against_cnns.py cifar10/ --entries pyramid depthwise rope resnet
    python examples/pyramid_against_cnns.py camvid/ --entries pyramid unet lraspp --batch-size 8 --seconds 600

All get the pyramid's loss, augmentation and optimiser. The rivals also get flips, in training and in their answers.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import racing
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from translution import create_model
from translution.data.batches import TrainBatches
from translution.data.options import Augment
from translution.data.pipeline import Data, open_data
from translution.training.optimizers import Optimizer, make_optimizer
from translution.training.optimizers.groups import BETAS, pyramid_rates
from translution.training.options import Recipe
from translution.training.planning.recipes import PYRAMID, SEGMENTER
from translution.training.scoring import score
from translution.training.speed.fusing import fuse


class Trial(NamedTuple):
    entry: str
    dim: int  # of the last stage
    depth: int  # of a pyramid. A ResNet has half as many blocks in each stage, and a U-Net halves its map so often.
    batch_size: int
    precision: str
    timed_on: str
    lr: float = 0
    steps: int = 0
    seed: int = 0


def resnet(trial: Trial, classes: int) -> nn.Module:
    """timm's, with the stem of a ResNet for small images."""
    widths, blocks = [trial.dim // 4, trial.dim // 2, trial.dim], [trial.depth // 2] * 3
    model = timm.models.ResNet(timm.models.resnet.BasicBlock, [*blocks, 1], classes, channels=(*widths, trial.dim))
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64)
    model.layer4 = nn.Identity()
    return model


class UNet(nn.Module):
    """Ronneberger et al.'s, with BatchNorm and padding."""

    def __init__(self, trial: Trial, classes: int) -> None:
        super().__init__()
        widths = [trial.dim >> back for back in range(trial.depth, -1, -1)]
        self.down = nn.ModuleList(self.pair(*pair) for pair in pairwise([3, *widths]))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(self.pair(2 * width, width) for width in widths[-2::-1])
        self.fc = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def pair(inputs: int, width: int) -> nn.Module:
        convolutions = (nn.Conv2d(own, width, 3, padding=1, bias=False) for own in (inputs, width))
        return nn.Sequential(*(part for own in convolutions for part in (own, nn.BatchNorm2d(width), nn.ReLU(True))))

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for layer in self.down:
            skips.append(x := layer(F.max_pool2d(x, 2, ceil_mode=True) if skips else x))
        for widen, layer, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = layer(torch.cat([skip, widen(x)[..., : skip.shape[2], : skip.shape[3]]], 1))
        return self.fc(x)


def lraspp(trial: Trial, classes: int) -> nn.Module:
    """torchvision's, on MobileNetV3-Large at `dim` / 256 of its width."""
    backbone = torchvision.models.mobilenet_v3_large(dilated=True, width_mult=trial.dim / 256)
    return torchvision.models.segmentation.lraspp._lraspp_mobilenetv3(backbone, classes)


class Flipping(nn.Module):
    """Answers with the mean over an image and its mirror image."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        for norm in (own for own in inner.modules() if isinstance(own, nn.BatchNorm2d)):
            norm.momentum = 0.2

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.logits(x)
        mirrored = self.logits(x.flip(-1))
        return (self.logits(x) + (mirrored.flip(-1) if mirrored.ndim > 2 else mirrored)) / 2

    def logits(self, x: Tensor) -> Tensor:
        y = self.inner(x.contiguous(memory_format=torch.channels_last))
        return y["out"] if isinstance(y, dict) else y


RIVALS: dict[str, Callable[[Trial, int], nn.Module]] = {"resnet": resnet, "unet": UNet, "lraspp": lraspp}
# The block that follows a pyramid's convolutions.
CONTROLS = {"pyramid": None, "conv": "", "depthwise": "+depthwise", "rope": "+attention:position=rope"}


class Learner(racing.Learner):
    def __init__(self, trial: Trial, device: str, data: Data) -> None:
        super().__init__(trial, device)
        self.data, kind, train = data, data.kind, data.split("train")
        rule, epochs = SEGMENTER if kind.best == "segmenter" else PYRAMID, trial.steps * trial.batch_size / len(train)
        values = kind.suited(train, rule.values(rule.sizes[0], {}, max(1, trial.steps), epochs / 3.3))
        changes = {name: values[name] for name in vars(Augment()).keys() & values.keys()}
        augment, self.decay = Augment(**changes, flip=trial.entry in RIVALS), values["decay"]
        self.batches = TrainBatches(train, batch_size=trial.batch_size, seed=trial.seed, augment=augment)
        recipe = Recipe(optimizer="muon", lr=trial.lr, weight_decay=values["weight_decay"])
        self.model, self.optimizer = (self.rival if trial.entry in RIVALS else self.pyramid)(recipe)

    def pyramid(self, recipe: Recipe) -> tuple[nn.Module, Any]:
        trial, added = self.trial, CONTROLS[self.trial.entry]
        sizes = {
            "dim": trial.dim,
            "heads": trial.dim // 32,
            "mlp_dim": 2 * trial.dim,
            "depth": trial.depth + bool(added),
        }
        mixer = None if added is None else f"conv*{trial.depth}{added}"
        model = create_model("pyramid-a", mixer=mixer, views=2, **sizes, **self.data.kind.model_options())
        model.whiten(self.batches.get(0)[0])
        fuse(model.to(self.world.device))
        return model, make_optimizer(model, recipe, self.world.device)

    def rival(self, recipe: Recipe) -> tuple[nn.Module, Any]:
        model = Flipping(RIVALS[self.trial.entry](self.trial, len(self.data.kind.task.outputs))).to(self.world.device)
        heads = [weight for name, weight in model.named_parameters() if ".fc." in name or "_classifier." in name]
        filters = [weight for weight in model.parameters() if weight.ndim == 4 and weight not in {*heads}]
        rates, momentum = pyramid_rates(segments=self.data.kind.best == "segmenter")
        rest = [weight for weight in model.parameters() if weight not in {*heads, *filters}]
        groups = [
            {"params": filters, "weight_decay": recipe.weight_decay, "momentum": momentum},
            {"params": heads, "rate": rates["head"]},
            {"params": rest, "rate": rates["rest"]},
        ]
        return model, Optimizer(groups, [(own, False) for own in filters], lr=recipe.lr, betas=BETAS, weight_decay=0)

    def scores(self) -> dict[str, float]:
        metric, run = self.data.kind.task.metric_names[0], partial(score, batch_size=self.trial.batch_size)
        return {name: run(self.model, self.data.split(name), self.world)[metric] for name in ("val", "test")}


def main() -> None:
    args = racing.parser_for(__doc__, [*CONTROLS, *RIVALS], ["128x2", "192x2"], batch_size=128).parse_args()
    given = args.batch_size, args.precision, args.timed_on
    models = [Trial(entry, *map(int, size.split("x")), *given) for entry in args.entries for size in args.sizes]
    racing.Race(partial(Learner, data=open_data(args.data)), args.log, args.device).run(models, args, max)


if __name__ == "__main__":
    main()
