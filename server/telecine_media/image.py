"""Reads a still image as transformers does: upright by its EXIF tag, in RGB."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from telecine_media.errors import InvalidRequest, OverLimit
from telecine_media.limits import MAX_PIXELS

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
        # A PNG's own method decodes the picture, to see whether an EXIF tag follows it.
        is_all_known = image.format == "PNG" and not _anything_follows_pixels(path)
        exif = Image.Image.getexif(image) if is_all_known else image.getexif()
        sideways = exif.get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
        # Pillow reports a TIFF's size as already upright.
        return image.size[::-1] if sideways and image.format != "TIFF" else image.size


def _anything_follows_pixels(png: str) -> bool:
    with Path(png).open("rb") as file:
        file.seek(8)
        have_begun = False
        while (header := file.read(8)) and (kind := header[4:]) != b"IEND":
            if have_begun and kind != b"IDAT":
                return True
            have_begun = kind == b"IDAT"
            file.seek(int.from_bytes(header[:4]) + 4, os.SEEK_CUR)  # With its checksum.
    return False


def read_image(path: str) -> NDArray[np.uint8]:
    with _open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
