"""What all pictures share. They never touch pyplot, so they need no display and leave a caller's figures alone."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from translution.atomic import replacing
from translution.extras import require

_STYLE = {
    "text.parse_math": False,  # a $ in a user's text is a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yields a matplotlib figure of this many inches, then saves it as a PNG."""
    matplotlib, figures = require("matplotlib", "plots"), require("matplotlib.figure", "plots")
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = figures.Figure((width, height), dpi=110, layout="constrained")
        yield figure
        with replacing(path) as file:
            figure.savefig(file, format="png")


def mosaic(axes: Any, tiles: np.ndarray, rows: Sequence[str], columns: Sequence[str], **options: Any) -> Any:
    """Draws (rows, columns, height, width[, 4]) tiles as one image, which stays quick for hundreds of them."""
    down, across, height, width = tiles.shape[:4]
    gap = max(1, round(0.05 * max(height, width)))
    colours = [(0, 0)] * (tiles.ndim - 4)
    padded = np.pad(tiles, [(0, 0), (0, 0), (0, gap), (0, gap), *colours], constant_values=0 if colours else np.nan)
    joined = padded.swapaxes(1, 2).reshape(down * (height + gap), across * (width + gap), *tiles.shape[4:])
    image = axes.imshow(joined[:-gap, :-gap], interpolation="nearest", **options)
    axes.set_yticks(np.arange(down) * (height + gap) + (height - 1) / 2, rows)
    axes.set_xticks(np.arange(across) * (width + gap) + (width - 1) / 2, columns)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return image


def colour_map(name: str) -> Any:
    return require("matplotlib", "plots").colormaps[name]
