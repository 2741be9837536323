"""Reads still images in the client: for endpoints, OCR and previews."""

import base64
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image

from telecine.errors import TelecineError
from telecine.types import MediaId, ServerPath, Source
from telecine_media.errors import UserFacingError
from telecine_media.image import open_image, upright_rgb

_PNG_SIGNATURE = b"\x89PNG"


def local_file(source: Source) -> Path | zipfile.Path:
    assert not isinstance(source, MediaId | ServerPath), "benchmarks name files on the client"
    return source if isinstance(source, zipfile.Path) else Path(source)


@contextmanager
def opened(content: bytes, name: object) -> Iterator[Image.Image]:
    """Opens an image file's contents. A failure to read it is reported under `name`."""
    try:
        with open_image(content, limit_pixels=False) as image:
            yield image
    except UserFacingError as error:
        raise TelecineError(f"{name} is not a readable image") from error


def _content(source: Source) -> bytes:
    try:
        return local_file(source).read_bytes()
    except OSError as error:
        raise TelecineError(f"cannot read {source}: {error.strerror}") from error


def upright(source: Source, min_side: int | None = None) -> Image.Image:
    """Returns the image in upright RGB, as the server would read it.

    With `min_side`, a JPEG is decoded at the smallest scale whose longer side is at least that.
    """
    with opened(_content(source), source) as image:
        if min_side:
            width, height = (max(side * min_side // max(image.size), 1) for side in image.size)
            image.draft("RGB", (width, height))
        return upright_rgb(image)


def for_endpoint(source: Source) -> bytes:
    """Returns the file itself if every endpoint would read it alike, or else a PNG of it."""
    content = _content(source)
    with opened(content, source) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if image.format in ("JPEG", "PNG") and image.mode == "RGB" and is_upright:
            return content
        png = io.BytesIO()
        upright_rgb(image).save(png, "PNG")
    return png.getvalue()


def thumbnail(source: Source, max_side: int) -> bytes:
    """Returns the image as a small JPEG."""
    image = upright(source, max_side)
    image.thumbnail((max_side, max_side))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=75, optimize=True)
    return jpeg.getvalue()


def data_url(content: bytes) -> str:
    kind = "png" if content.startswith(_PNG_SIGNATURE) else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
