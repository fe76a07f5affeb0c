"""The demo's one picture."""

from pathlib import Path
from typing import Any

import numpy as np

from translution.report.curves import series
from translution.report.demo import PLACES, Reader, Result
from translution.report.figures import drawing

_COLOURS = ("#666666", "#0b63c5")
_WRONG = "#d1261b"
_SHOWN = 6
_MAPPED = 50  # digits behind each cell of the accuracy maps


def draw_demo(results: list[Result], images: np.ndarray, labels: np.ndarray, path: Path) -> None:
    """Takes the four results in the order of training, and the held-out digits."""
    places = np.random.RandomState(0).random_sample((2, _SHOWN, 2))
    with drawing(path, 12, 8) as figure:
        titles = (
            "1. Trained on digits anywhere on the canvas",
            "2. Trained on centred digits only, then tested on moved ones (both with the polyphase stem)",
        )
        for index, (half, title) in enumerate(zip(figure.subfigures(2, 1, hspace=0.04), titles, strict=True)):
            pair = results[2 * index : 2 * index + 2]
            readers = [Reader(result.run) for result in pair]
            half.suptitle(title, x=0.01, ha="left", fontsize=13, fontweight="bold")
            left, right = half.subfigures(1, 2, width_ratios=(2, 3))
            first = slice(index * _SHOWN, (index + 1) * _SHOWN)  # the first held-out digits, not a selection
            _examples(left, pair, readers, images[first], labels[first], places[index])
            if index == 0:
                _curves(right, pair)
            else:
                _maps(right, pair, readers, images[:_MAPPED], labels[:_MAPPED])


def _examples(
    figure: Any, pair: list[Result], readers: list[Reader], images: np.ndarray, labels: np.ndarray, places: np.ndarray
) -> None:
    canvases = readers[0].canvases(images, places)
    guesses = [reader.read(canvases) for reader in readers]
    for index, axes in enumerate(figure.subplots(2, _SHOWN // 2).flat):
        axes.imshow(canvases[index, 0].numpy(), cmap="gray", vmin=0, vmax=1)
        axes.axis("off")
        for side, (result, colour) in enumerate(zip(pair, _COLOURS, strict=True)):
            name, guess = result.mixer.partition(":")[0], guesses[side][index]
            right = guess == labels[index]
            style = {"color": colour if right else _WRONG, "va": "top", "fontsize": 8}
            axes.text(
                0, -0.03 - 0.1 * side, f"{name} {guess}{'' if right else ' ✗'}", transform=axes.transAxes, **style
            )


def _curves(figure: Any, pair: list[Result]) -> None:
    axes = figure.subplots()
    for result, colour in zip(pair, _COLOURS, strict=True):
        steps, accuracy = series(result.log, "val", "accuracy")
        axes.plot(steps, 100 * accuracy, "o-", color=colour, label=f"{result.mixer}: {result.moved:.1%}")
    axes.set(xlabel="training step", ylabel="held-out accuracy (%)", ylim=(0, 100))
    axes.set_xlim(left=0)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(loc="lower right", fontsize=12, labelcolor="linecolor", reverse=True)


def _maps(figure: Any, pair: list[Result], readers: list[Reader], images: np.ndarray, labels: np.ndarray) -> None:
    panels = figure.subplots(1, 2, sharey=True)
    kind = readers[0].kind
    edge = (kind.image_size[0] - kind.object_size[0]) / 2 * PLACES / (PLACES - 1)
    for axes, result, reader, colour in zip(panels, pair, readers, _COLOURS, strict=True):
        accuracy = 100 * reader.accuracy_by_place(images, labels)
        image = axes.imshow(
            accuracy, cmap="viridis", vmin=0, vmax=100, extent=(-edge, edge, edge, -edge), aspect="auto"
        )
        axes.set_title(
            f"{result.mixer}\n{result.centred:.1%} centred, {result.moved:.1%} moved", color=colour, fontsize=11
        )
        axes.set_xlabel("pixels moved right")
    panels[0].set_ylabel("pixels moved down")
    figure.colorbar(image, ax=panels, label=f"accuracy (%) of {len(labels)} digits moved there")
