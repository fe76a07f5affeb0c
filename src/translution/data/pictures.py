"""One image file as the picture that a viewer shows."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from translution.data.files import VERSION, require

MAX_PIXELS = 175_000_000  # just under Pillow's own refusal, which is global to the process and so is left alone
IMAGE_ENDINGS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
DEEP = "grey of more than 8 bits"

_BITS, _PHOTOMETRIC, _SAMPLES, _SAMPLE_FORMAT = 258, 262, 277, 339  # TIFF's tags


@cache
def _pillow() -> tuple[Any, Any, tuple[str, ...]]:
    image = require("PIL.Image", "images")
    image.init()
    # A file's contents choose its decoder, so the others stay off: EPS, for one, would run Ghostscript.
    formats = tuple(name for name in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF") if name in image.OPEN)
    return image, require("PIL.ImageOps", "images"), formats


def read_picture(
    path: str | os.PathLike[str], at_least: int | None = None, *, deep: bool = False, version: int = VERSION
) -> np.ndarray:
    """Upright uint8 pixels, (height, width, 1 or 3). A JPEG may be decoded smaller, down to `at_least` a side.

    With `deep`, a grey picture of more than 8 bits comes as float32, with the values that it holds.
    """
    with _opened(path) as image:
        if at_least is not None:
            image.draft(None, (at_least, at_least))
        tags = dict(image.tag_v2) if image.format == "TIFF" and version > 1 else {}
        _pillow()[1].exif_transpose(image, in_place=True)
        if image.mode[0] not in "IF":
            return np.atleast_3d(_shown(image))
        values, floats = np.asarray(image), image.mode == "F"
    if tags.get(_SAMPLE_FORMAT, (1,))[0] == 1 and tags.get(_BITS) == (32,):  # which Pillow takes for signed
        values = values.view(np.uint32)
    values = np.nan_to_num(values.astype(np.float32), posinf=0 if deep else None, neginf=0 if deep else None)
    if tags.get(_PHOTOMETRIC) == 0:  # WhiteIsZero, which Pillow inverts only up to 8 bits
        values = (1 if floats else 2 ** tags[_BITS][0] - 1) - values
    if deep:
        return np.atleast_3d(values)
    white = 65535 if not floats else 1 if values.max() <= 1 else 255
    if version > 1 and (values.min() < -0.1 * white or values.max() > 1.1 * white):
        raise ValueError(
            f"{path} holds values from {values.min():g} to {values.max():g}, but the run reads 8-bit images"
        )
    return np.atleast_3d(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))


def traits(path: str | os.PathLike[str]) -> Iterator[str]:
    """`DEEP`, and what `read_picture` leaves out of this file, in words for the user."""
    with _opened(path) as image:
        if image.mode[0] in "IF":
            yield DEEP
        elif any(";16" in str(tile.args) for tile in image.tile) and image.format != "BMP":
            yield "Only the upper 8 of 16 bits of colour are read"
        if image.has_transparency_data:
            yield "Transparent parts are read as white"
        elif image.format == "TIFF" and image.tag_v2.get(_SAMPLES, 1) > len(image.getbands()):
            yield "Only the first three channels are read"
        if image.mode == "F" and not np.isfinite(np.asarray(image)).all():
            yield "NaN and infinity are read as 0"
        if getattr(image, "is_animated", False):
            yield "Only the first frame or page is read"


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    pillow, _, formats = _pillow()
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # Pillow warns of odd metadata
        try:
            image = pillow.open(file, formats=formats)
            if image.width * image.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            yield image
        except pillow.DecompressionBombError as error:
            raise ValueError(f"{path} is past the limit of {MAX_PIXELS:,} pixels") from error
        except pillow.UnidentifiedImageError as error:
            cause = f"is damaged or not an image ({', '.join(formats)})" if os.path.getsize(path) else "is empty"
            raise ValueError(f"{path} {cause}") from error
        except MemoryError as error:
            raise MemoryError(f"not enough memory to decode {path}") from error
        except Exception as error:  # decoders raise many types, SyntaxError and struct.error among them
            raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _shown(image: Any) -> np.ndarray:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        pillow = _pillow()[0]
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == mode else image.convert(mode))
