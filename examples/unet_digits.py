"""Trains a small U-Net with Translution layers to segment digits, then runs it on a larger canvas.

    python examples/unet_digits.py mnist/

Two digits lie on each canvas, and every pixel is to be labelled with its digit's class or as background. The
layers work at the coarsest level.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution import ChannelsFirst, create_mixer

BACKGROUND, SIDE = 10, 14  # the digits are halved to 14 pixels


def stage(channels_in: int, channels_out: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels_in, channels_out, 3, stride, 1), nn.GroupNorm(1, channels_out), nn.GELU())


class UNet(nn.Module):
    def __init__(self, mixer: str, grid: tuple[int, int], dim: int = 48) -> None:
        super().__init__()
        self.fine, self.coarse = stage(1, 8), nn.Sequential(stage(8, 16, 2), stage(16, dim, 2))
        self.blocks = nn.ModuleList()
        for _ in range(2):
            self.blocks.append(nn.Sequential(nn.GroupNorm(1, dim), ChannelsFirst(create_mixer(mixer, dim, 2, grid))))
            self.blocks.append(nn.Sequential(nn.Conv2d(dim, 2 * dim, 1), nn.GELU(), nn.Conv2d(2 * dim, dim, 1)))
        self.up = nn.Sequential(nn.Conv2d(dim, 16, 1), nn.Upsample(scale_factor=4, mode="bilinear"))
        self.head = nn.Sequential(nn.Conv2d(16 + 8, 24, 1), nn.GELU(), nn.Conv2d(24, BACKGROUND + 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        x = self.coarse(fine)
        for block in self.blocks:
            x = x + block(x)
        return self.head(torch.cat([self.up(x), fine], 1))


def canvases(digits: Tensor, labels: Tensor, count: int, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Images with a digit somewhere in each half, and the class of every pixel."""
    images, targets = torch.zeros(count, 1, *size), torch.full((count, *size), BACKGROUND)
    for image, target in zip(images, targets, strict=True):
        for half in range(2):
            index, top, left = (
                int(torch.randint(n, ())) for n in (len(digits), size[0] - SIDE + 1, size[1] // 2 - SIDE + 1)
            )
            place = slice(top, top + SIDE), slice(left + half * size[1] // 2, left + half * size[1] // 2 + SIDE)
            image[0][place] = digits[index]
            target[place] = torch.where(digits[index] > 0.3, labels[index], BACKGROUND)
    return images, targets


def read(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    images, labels = (
        torch.tensor(
            np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())[header:], np.uint8)
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return F.avg_pool2d(images.view(-1, 28, 28) / 255, 2), labels.long()


def main(arguments: list[str] | None = None) -> dict[tuple[int, int], float]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a folder of MNIST's four gzipped IDX files")
    parser.add_argument("--mixer", default="depthwise", help="one that takes any size")
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    train, test, size = read(options.data, "train"), read(options.data, "t10k"), (24, 32)
    model = UNet(options.mixer, (size[0] // 4, size[1] // 4))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=options.steps)
    weights = torch.tensor([1.0] * BACKGROUND + [0.1])  # nine pixels in ten are background
    for _ in range(options.steps):
        images, targets = canvases(*train, 16, size)
        optimizer.zero_grad()
        F.cross_entropy(model(images), targets, weights).backward()
        optimizer.step()
        schedule.step()

    scores = {}
    for height, width in (size, (32, 48)):
        images, targets = canvases(*test, 200, (height, width))
        with torch.no_grad():
            right, ink = model(images).argmax(1) == targets, targets != BACKGROUND
        scores[height, width] = right[ink].float().mean().item()
        print(f"{height} × {width}: {scores[height, width]:.1%} of the digits' pixels are right,", end=" ")
        print(f"and {right[~ink].float().mean():.1%} of the background")
    return scores


if __name__ == "__main__":
    main()
