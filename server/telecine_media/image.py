"""Reads a still image as transformers does: upright by its EXIF tag, in RGB.

The bare client uses this module, so it imports neither NumPy nor PyAV.
"""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from telecine_media.errors import InvalidRequest, OverLimit
from telecine_media.limits import MAX_PIXELS

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


@contextmanager
def open_image(source: str | bytes, limit_pixels: bool = True) -> Iterator[Image.Image]:
    """Opens a path or a file's contents. Pillow's errors in the block become errors for the user.

    Without `limit_pixels`, only Pillow's own, larger limit on the size applies.
    """
    try:
        # Given a path, Pillow maps a raw grey TIFF at its upright size, and scrambles it.
        file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")  # noqa: SIM115
        with file, Image.open(file, formats=_FORMATS) as image:
            if limit_pixels and image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise OverLimit(f"the image has more than {MAX_PIXELS} pixels") from error
    except UnidentifiedImageError as error:
        raise InvalidRequest(f"not an image in any of {', '.join(_FORMATS)}") from error
    except (OSError, SyntaxError, ValueError) as error:
        # Pillow's own errors have no number, and EINVAL is a seek to where a bad header points.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise InvalidRequest(f"the file cannot be read: {error.strerror}") from error
        raise InvalidRequest(f"the image is damaged: {error}") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    """Decodes an open image, which it may change in place."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white.
        high_bytes = "L;16B" if image.mode == "I;16B" else "L;16"
        image = Image.frombytes("L", image.size, image.tobytes(), "raw", high_bytes)
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: str) -> Image.Image:
    with open_image(path) as image:
        return upright_rgb(image)


def image_size(path: str) -> tuple[int, int]:
    """Returns the upright width and height, if possible without decoding the image."""
    with open_image(path) as image:
        if image.format == "PNG" and not _anything_follows_pixels(path):
            # A PNG's own method would decode the pixels, to see whether an EXIF tag follows them.
            exif = Image.Image.getexif(image)
        else:
            exif = image.getexif()
        sideways = exif.get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
        # Pillow reports a TIFF's size as already upright.
        return image.size[::-1] if sideways and image.format != "TIFF" else image.size


def _anything_follows_pixels(png: str) -> bool:
    with Path(png).open("rb") as file:
        file.seek(8)
        in_pixels = False
        while (header := file.read(8)) and (kind := header[4:]) != b"IEND":
            if in_pixels and kind != b"IDAT":
                return True
            in_pixels = kind == b"IDAT"
            file.seek(int.from_bytes(header[:4]) + 4, os.SEEK_CUR)  # With its checksum.
    return False
