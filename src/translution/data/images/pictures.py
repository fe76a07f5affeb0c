"""One image file as the picture that a viewer shows."""

import hashlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np

from translution.data.cut import array_key, key_of
from translution.data.files import ending
from translution.extras import require

MAX_PIXELS = 175_000_000  # just under Pillow's own refusal, which is global to the process and so is left alone
IMAGE_ENDINGS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
DEEP, COLOUR = "more than 8 bits", "colour"

_SMALL = 2**14  # bytes of a JPEG, below which Pillow may spend longer on its header than on its pixels
_BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES, _SAMPLE_FORMAT = 258, 262, 274, 277, 339  # TIFF's and EXIF's tags
_UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


def is_picture(name: str) -> bool:
    return ending(name) in IMAGE_ENDINGS


@cache
def _pillow() -> tuple[Any, tuple[str, ...]]:
    image = require("PIL.Image", "images")
    image.init()
    # A file's contents choose its decoder, so the others stay off: EPS, for one, would run Ghostscript.
    formats = tuple(name for name in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF") if name in image.OPEN)
    return image, formats


def read_picture(path: str | os.PathLike[str], at_least: int | None = None, *, deep: bool = False) -> np.ndarray:
    """Upright uint8 pixels, (height, width, 1 or 3). A JPEG may be decoded smaller, down to `at_least` a side.

    With `deep`, a picture of more than 8 bits comes with the values that it holds.
    """
    with open(path, "rb", _SMALL) as file:
        plain = _plain_jpeg(content := file.read(_SMALL))
        if plain and min(plain[1]) < 2 * (at_least or MAX_PIXELS):
            with suppress(ValueError):  # the long way finds the words for it
                pixels = _pillow()[0].frombytes(*plain[:2], content, "jpeg", plain[0], "").tobytes()
                return np.ndarray((*plain[1][::-1], len(plain[0])), np.uint8, bytearray(pixels))
        with opened(path, file) as image:
            if at_least is not None:
                image.draft(None, (at_least, at_least))
            values = _deep_colour(path, file, image) if deep and _is_deep_colour(image) else _values(image)
    return values if deep else as_8_bits(str(path), values)


def _plain_jpeg(content: bytes) -> tuple[str, tuple[int, int], int] | None:
    """The mode, size and header's length of a small, whole JPEG with no EXIF. A set's files often share one header."""
    if len(content) >= _SMALL or content[:2] + content[-2:] != b"\xff\xd8\xff\xd9":
        return None
    scan = content.find(b"\xff\xda") + 2
    return _plain_header(content[: scan + int.from_bytes(content[scan : scan + 2])])


@lru_cache(maxsize=64)
def _plain_header(header: bytes) -> tuple[str, tuple[int, int], int] | None:
    with suppress(ValueError, OSError), opened("", file := io.BytesIO(header)) as image:
        if image.mode in ("L", "RGB") and file.tell() == len(header) and all(app == "APP0" for app, _ in image.applist):
            return image.mode, image.size, len(header)
    return None


def pixels_of(name: str, image: Any, *, deep: bool) -> np.ndarray:
    """`read_picture` for a PIL image."""
    return _values(image) if deep else as_8_bits(name, _values(image))


def as_8_bits(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    white = 65535 if values.dtype.kind != "f" else 1 if values.max() <= 1 else 255
    if values.min() < -0.1 * white or values.max() > 1.1 * white:
        raise ValueError(
            f"{name} holds values from {values.min():g} to {values.max():g}, but the run reads 8-bit images"
        )
    return np.rint(values.astype(np.float32).clip(0, white) * (255 / white)).astype(np.uint8)


def screen(path: str) -> tuple[int, bytes, list[str]]:
    """A picture's key, its file's hash, and its traits: `DEEP`, `COLOUR`, and what `read_picture` leaves out.

    The key is that of its pixels. For a JPEG it is that of their code, which needs no decoding and holds no metadata.
    """
    with open(path, "rb", 0) as file:
        content = file.read()
    if plain := _plain_jpeg(content):
        key = key_of(content[plain[2] :].partition(b"\xff\xd9")[0])
        return key, hashlib.sha256(content).digest(), [COLOUR] * (plain[0] == "RGB")
    with opened(path, io.BytesIO(content)) as image:
        traits = {
            DEEP: image.mode[0] in "IF" or _is_deep_colour(image),
            COLOUR: image.mode[0] not in "1LIF",
            "Transparent parts are read as white": image.has_transparency_data,
            "Only the first three channels are read": _tags(image).get(_SAMPLES, 1) > len(image.getbands()),
            "NaN and infinity are read as 0": image.mode == "F" and not np.isfinite(np.asarray(image)).all(),
            "Only the first frame or page is read": getattr(image, "is_animated", False),
        }
        scan = content[image.fp.tell() :] if image.format in ("JPEG", "MPO") else None  # Pillow has read up to it
        pixels = None if (scan and scan.endswith(b"\xff\xd9")) or traits[DEEP] else _values(image)
    if scan:
        key = key_of(scan.partition(b"\xff\xd9")[0])
    else:
        key = array_key(read_picture(path, deep=True) if pixels is None else pixels)
    return key, hashlib.sha256(content).digest(), [trait for trait, held in traits.items() if held]


@contextmanager
def opened(path: str | os.PathLike[str], file: Any) -> Iterator[Any]:
    pillow, formats = _pillow()
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of odd metadata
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


def _tags(image: Any) -> dict[int, Any]:
    return dict(image.tag_v2) if image.format == "TIFF" else {}


def _values(image: Any) -> np.ndarray:
    tags, mode = _tags(image), "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode[0] in "IF":
        values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
        if tags.get(_SAMPLE_FORMAT, (1,))[0] == 1 and tags.get(_BITS) == (32,):  # which Pillow takes for signed
            values = values.view(np.uint32)
        if tags.get(_PHOTOMETRIC) == 0:  # WhiteIsZero, which Pillow inverts only up to 8 bits
            values = (1 if image.mode == "F" else 2 ** tags[_BITS][0] - 1) - values
    elif image.has_transparency_data:
        pillow = _pillow()[0]
        values = np.array(
            pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(mode)
        )
    else:
        values = np.array(image if image.mode == mode else image.convert(mode))
    return upright(image, np.atleast_3d(values))


def upright(image: Any, values: np.ndarray) -> np.ndarray:
    """Pillow's `exif_transpose` also writes the tags back, and fails on a camera's odd ones."""
    turn, rows, columns = 0, 1, 1
    with suppress(Exception):  # viewers pass over damaged tags too
        turn, rows, columns = _UPRIGHT[image.getexif()[_ORIENTATION]]
    return values.swapaxes(0, turn)[::rows, ::columns]


def upright_size(image: Any) -> tuple[int, int]:
    """The height and width."""
    height, width = upright(image, np.broadcast_to(0, image.size[::-1])).shape
    return height, width


def _is_deep_colour(image: Any) -> bool:
    return image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF") and ";16" in str(image.tile[0].args)


def _deep_colour(path: str | os.PathLike[str], file: Any, image: Any) -> np.ndarray:
    """Pillow keeps the upper byte of 16-bit colour. Told that the bytes come in the other order, it gives the lower."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(args: Any) -> Any:
        return args[:-1] + other[args[-1]] if isinstance(args, str) else (swapped(args[0]), *args[1:])

    upper = _values(image).astype(np.uint16)
    with opened(path, file) as again:
        again.tile = [tile._replace(args=swapped(tile.args)) for tile in again.tile]
        return 256 * upper + _values(again)
