"""Reads a still image as transformers does: upright by its EXIF tag, in RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from telecine_server.errors import InvalidRequest, OverLimit
from telecine_server.limits import MAX_PIXELS

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


@contextmanager
def _open(path: str) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps a raw grey TIFF at its upright size, and scrambles it.
        with Path(path).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise OverLimit(f"the image has more than {MAX_PIXELS} pixels") from error
    except UnidentifiedImageError as error:
        raise InvalidRequest(f"not an image in any of {', '.join(_FORMATS)}") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InvalidRequest(f"the image is damaged: {error}") from error


def image_size(path: str) -> tuple[int, int]:
    """The upright width and height."""
    with _open(path) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
        # Pillow reports a TIFF's size as already upright.
        return image.size[::-1] if sideways and image.format != "TIFF" else image.size


def read_image(path: str) -> NDArray[np.uint8]:
    with _open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.asarray(image.convert("RGB"))
