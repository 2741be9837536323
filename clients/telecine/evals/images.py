"""Still images, as the client itself needs them."""

import base64
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from telecine.errors import TelecineError
from telecine.types import MediaId, ServerPath, Source

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Those that the server reads.
_PNG_SIGNATURE = b"\x89PNG"


def local_file(source: Source) -> Path | zipfile.Path:
    assert not isinstance(source, MediaId | ServerPath), "benchmarks name files on the client"
    return source if isinstance(source, zipfile.Path) else Path(source)


@contextmanager
def opened(content: bytes, name: object) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise TelecineError(f"{name} is not a readable image") from error


def _content(source: Source) -> bytes:
    try:
        return local_file(source).read_bytes()
    except OSError as error:
        raise TelecineError(f"cannot read {source}: {error.strerror}") from error


def upright(source: Source, least_side: int | None = None) -> Image.Image:
    """With `least_side`, a JPEG is decoded at a fraction of its size whose longer side has that."""
    with opened(_content(source), source) as image:
        if least_side:
            width, height = (max(side * least_side // max(image.size), 1) for side in image.size)
            image.draft("RGB", (width, height))
        return ImageOps.exif_transpose(image).convert("RGB")


def for_endpoint(source: Source) -> bytes:
    """The file itself where every endpoint would read it alike, or else its pixels as a PNG."""
    with opened(content := _content(source), source) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if image.format in ("JPEG", "PNG") and image.mode == "RGB" and is_upright:
            return content
    upright(source).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def thumbnail(source: Source, max_side: int) -> bytes:
    picture = upright(source, max_side)
    picture.thumbnail((max_side, max_side))
    picture.save(encoded := io.BytesIO(), "JPEG", quality=75, optimize=True)
    return encoded.getvalue()


def data_url(content: bytes) -> str:
    kind = "png" if content.startswith(_PNG_SIGNATURE) else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
