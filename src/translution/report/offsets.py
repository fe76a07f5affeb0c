"""What the tables hold, offset by offset."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from translution.geometry import Geometry
from translution.models.base import Model
from translution.report.figures import colour_map, drawing, mosaic

_MEASURES = (
    "size: root mean square of the offset's matrix",
    "likeness: cosine with the neighbouring offsets' matrices",
)


def rows_by_offset(geometry: Geometry) -> np.ndarray:
    """The table row of each offset on the built grid, lowest offset first on each axis; -1 where no pair attends.

    Under sharing="absolute" a row belongs to a pair, so the result is (queries, keys).
    """
    grid, first = geometry.grid, int(geometry.class_token)
    if geometry.absolute:
        query, key = np.indices((geometry.tokens(grid) - first,) * 2) + first
    else:
        offsets = np.meshgrid(*[np.arange(1 - side, side) for side in grid], indexing="ij")
        query = np.ravel_multi_index([offset.clip(min=0) for offset in offsets], grid) + first
        key = np.ravel_multi_index([(-offset).clip(min=0) for offset in offsets], grid) + first
    return np.where(geometry.attends(query, key, grid), geometry.row(query, key, grid), -1)


@torch.no_grad()
def measure(table: Tensor, rows: np.ndarray) -> np.ndarray:
    """(2, *rows.shape): each offset's size, and its mean cosine with the adjacent offsets that have another row.

    Rows start independent, with cosines scattered around 0, so a pattern in them has been learned.
    """
    flat = table.flatten(1)
    norms = torch.linalg.vector_norm(flat, dim=1).double().numpy()
    total, count = np.zeros(rows.shape), np.zeros(rows.shape)
    for axis in range(rows.ndim):
        lower, upper = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
        differ = (rows[lower] >= 0) & (rows[upper] >= 0) & (rows[lower] != rows[upper])
        here, there = rows[lower][differ], rows[upper][differ]
        dots = np.array([float(flat[a] @ flat[b]) for a, b in zip(here, there, strict=True)])  # copies no table
        for side in (lower, upper):
            total[side][differ] += dots / (norms[here] * norms[there]).clip(1e-30)
            count[side][differ] += 1
    size = np.where(rows >= 0, norms[rows] / flat.shape[1] ** 0.5, np.nan)
    return np.stack([size, total / np.where(count > 0, count, np.nan)])


def draw_offsets(model: Model, title: str, path: Path) -> bool:
    """Draws every table of the model, and says whether it has any."""
    found: dict[tuple[int, str], np.ndarray] = {}
    for block, mixer in enumerate(model.mixers):
        for letter in "qkv":
            if (table := getattr(mixer, f"{letter}_table", None)) is not None:
                found[block, letter] = measure(table, rows_by_offset(mixer.geometry))
    if not found:
        return False
    # A hybrid may have tables by offset and tables by pair, which share no axes.
    by_offset = {key: values for key, values in found.items() if not model.mixers[key[0]].geometry.absolute}
    shown = by_offset or found
    if next(iter(shown.values())).ndim == 2:
        _draw_lines(shown, title, path)
    else:
        key = "each tile is a map of offsets (query − key), with 0 in its centre" if by_offset else "queries × keys"
        if by_offset and len(model.config.grid) == 3:
            key += "; the offset in depth is written below it"
        _draw_maps(shown, f"{title}\n{key}", path)
    return True


def _keys(found: dict[tuple[int, str], np.ndarray]) -> tuple[list[int], list[str]]:
    return sorted({block for block, _ in found}), [letter for letter in "qkv" if any(letter == k[1] for k in found)]


def _draw_lines(found: dict[tuple[int, str], np.ndarray], title: str, path: Path) -> None:
    blocks, letters = _keys(found)
    with drawing(path, 4 * len(letters) + 2, 6.5) as figure:
        figure.suptitle(title)
        panels = figure.subplots(2, len(letters), sharex=True, squeeze=False)
        lines: dict[int, Any] = {}
        for (block, letter), values in found.items():
            offsets = np.arange(values.shape[1]) - values.shape[1] // 2
            colour = colour_map("viridis")(0.9 * block / max(1, blocks[-1]))
            for axes, curve in zip(panels[:, letters.index(letter)], values, strict=True):
                [lines[block]] = axes.plot(offsets, curve, ".-", color=colour, linewidth=1, markersize=3)
        for column, letter in zip(panels.T, letters, strict=True):
            column[0].set_title(f"{letter.upper()} table")
            column[1].set(xlabel="offset (query − key)", xscale="symlog")
            column[1].xaxis.set_major_formatter("{x:g}")
        for axes, name in zip(panels[:, 0], _MEASURES, strict=True):
            axes.set_ylabel(name.replace(": ", "\n"), fontsize=8)
        figure.legend(lines.values(), [f"block {block}" for block in lines], loc="outside right center")


def _draw_maps(found: dict[tuple[int, str], np.ndarray], title: str, path: Path) -> None:
    blocks, letters = _keys(found)
    tiles = np.full((len(blocks), len(letters), *next(iter(found.values())).shape), np.nan)
    for (block, letter), values in found.items():
        tiles[blocks.index(block), letters.index(letter)] = values
    if tiles.ndim == 6:  # a volume's slices stand side by side, and each table gets a row
        tiles = tiles.reshape(-1, *tiles.shape[2:]).swapaxes(1, 2)
        rows = [f"block {block}, {letter.upper()}" for block in blocks for letter in letters]
        columns = [str(depth - tiles.shape[1] // 2) for depth in range(tiles.shape[1])]
    else:
        rows, columns = [f"block {block}" for block in blocks], [f"{letter.upper()} table" for letter in letters]
    inches = min(1.4, 6 / len(columns), 18 / len(rows))
    with drawing(path, 2 * max(len(columns) * inches, 4) + 3, len(rows) * inches + 1.5) as figure:
        figure.suptitle(title)
        reach = max(1e-6, float(np.abs(np.nan_to_num(tiles[:, :, 1])).max()))
        styles: list[dict[str, Any]] = [{"cmap": "viridis"}, {"cmap": "coolwarm", "vmin": -reach, "vmax": reach}]
        for index, (axes, name, style) in enumerate(zip(figure.subplots(1, 2), _MEASURES, styles, strict=True)):
            figure.colorbar(mosaic(axes, tiles[:, :, index], rows, columns, **style), shrink=0.6)
            axes.set_title(name.replace(": ", "\n"))
