"""Unlabelled pictures and arrays, for `predict`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from translution.data.arrays.npz import is_array, read_array
from translution.data.arrays.source import blocks_of, channels_last, layout_of
from translution.data.files import Reading
from translution.data.images.pictures import is_picture, read_picture
from translution.data.labelled import Input
from translution.data.tables.sheets import is_table, read_unlabelled


def inputs_in(kind: Any, file: Path, reading: Reading) -> Iterator[Input | Exception]:
    if is_array(file.name):
        for index, example in enumerate(stacked(kind, str(file), read_array(file))):
            yield {"file": str(file), "index": index}, example
        return
    listed = is_table(file.name, any_json=True) or (reading.options.tabular and not is_picture(file.name))
    for line, name in read_unlabelled(file, reading, pictures=True) if listed else [(0, file.name)]:
        try:
            if not name:
                raise ValueError(f"{file}, line {line}: the row names no image")
            picture = read_picture(path := str(file.parent / name), kind.decoded_size, deep=kind.scale.deep)
            yield {"file": path}, kind.given(path, picture)
        except (OSError, ValueError) as error:
            yield error


def stacked(kind: Any, name: str, array: Any) -> Iterator[np.ndarray]:
    """The examples in an array of one or of many."""
    rank, shape, scale = len(kind.image_size), array.shape, kind.scale
    if not rank <= len(shape) <= rank + 2:
        raise ValueError(f"{name} has shape {shape}, expected one example or a stack of them, of {rank} axes each")
    # With one axis to spare, it is that of the channels if it has their number, and else that of the examples.
    last = shape[-1] in (1, 3, 4, kind.channels) and shape[1:] != kind.object_size
    single = len(shape) == rank or (len(shape) == rank + 1 and (last or shape[0] == kind.channels > 1))
    usual = kind.layout if len(kind.layout or "") == rank + 2 and "C" in kind.layout else None
    layout = f"N{'DHW'[-rank:]}" if len(shape) + single == rank + 1 else usual
    factor = 1
    if array.dtype != np.uint8:
        ends = np.array([(block.min(), block.max()) for block in blocks_of(array, single=single)], np.float64)
        low, peak = ends.min(), ends.max()
        if scale.eight_bit and scale.white == 255 and array.dtype.kind == "f" and peak < 8:
            if low < -0.1 or peak > 1.1:
                raise ValueError(f"{name} holds values from {low:g} to {peak:g}; give pixels from 0 to 1, or up to 255")
            factor = 255  # as libraries scale pixels
        scale.check(name, peak * factor)
    for block in blocks_of(array, single=single):
        for example in channels_last(block, layout_of(name, block, layout)):
            yield kind.given(name, example * np.float32(factor) if factor > 1 else example)
