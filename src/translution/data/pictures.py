"""One image file as the picture that a viewer shows."""

import os
import warnings
from functools import cache
from typing import Any

import numpy as np

from translution.data.files import require

MAX_PIXELS = 175_000_000  # just under Pillow's own refusal, which is global to the process and so is left alone
IMAGE_ENDINGS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)


@cache
def _pillow() -> tuple[Any, Any, tuple[str, ...]]:
    image = require("PIL.Image", "images")
    image.init()
    # A file's contents choose its decoder, so the others stay off: EPS, for one, would run Ghostscript.
    formats = tuple(name for name in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF") if name in image.OPEN)
    return image, require("PIL.ImageOps", "images"), formats


def read_picture(path: str | os.PathLike[str], at_least: int | None = None) -> np.ndarray:
    """Upright uint8 pixels, (height, width, 1 or 3). A JPEG may be decoded smaller, down to `at_least` a side."""
    pillow, operations, formats = _pillow()
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # Pillow warns of odd metadata
        try:
            image = pillow.open(file, formats=formats)
            if image.width * image.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            if at_least is not None:
                image.draft(None, (at_least, at_least))
            operations.exif_transpose(image, in_place=True)
            return np.atleast_3d(_shown(image))
        except pillow.DecompressionBombError as error:
            raise ValueError(f"{path} is past the limit of {MAX_PIXELS:,} pixels") from error
        except pillow.UnidentifiedImageError as error:
            cause = f"is damaged or not an image ({', '.join(formats)})" if os.path.getsize(path) else "is empty"
            raise ValueError(f"{path} {cause}") from error
        except MemoryError:
            raise
        except Exception as error:  # decoders raise many types, SyntaxError and struct.error among them
            raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _shown(image: Any) -> np.ndarray:
    if image.mode[0] in "IF":  # deep grey, which `convert` would clip at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode[0] == "I" else 1 if values.max() <= 1 else 255
        return np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        pillow = _pillow()[0]
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == mode else image.convert(mode))
