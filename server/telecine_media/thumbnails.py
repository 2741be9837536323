"""Chosen frames as JPEG files: small ones for showing people what a model saw, or any size."""

import asyncio
import io
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

from PIL import Image

from telecine_media.backends.base import Frame
from telecine_media.errors import InvalidRequest
from telecine_media.index import FrameIndex
from telecine_media.reader import MediaReader
from telecine_media.rgb import host_rgb

_MAX_FRAMES, _MAX_SIDE, _DEFAULT_SIDE, _QUALITY = 64, 1024, 192, 70
_AT_ONCE = 2


class Thumbnails:
    def __init__(self, reader: MediaReader) -> None:
        self._reader = reader
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def make(self, path: Path, indices: Sequence[int], max_side: int) -> list[bytes]:
        """One JPEG for each index, in the same order."""
        if not 1 <= len(indices) <= _MAX_FRAMES or max_side > _MAX_SIDE:
            raise InvalidRequest(
                f"ask for 1 to {_MAX_FRAMES} frames, of at most {_MAX_SIDE} pixels a side"
            )
        async with self._turns:
            index = await self._reader.index(path)
            if max(indices) >= index.frame_count:
                raise InvalidRequest(f"no frame {max(indices)}: the video has {index.frame_count}")
            wanted, sides = sorted(set(indices)), (index.track.width, index.track.height)
            shrink = min((max_side or _DEFAULT_SIDE) / max(sides), 1)
            width, height = (max(round(side * shrink), 1) for side in sides)
            made = await jpeg_frames(self._reader, path, index, wanted, (width, height), _QUALITY)
        return [made[wanted.index(frame)] for frame in indices]


async def jpeg_frames(
    reader: MediaReader,
    path: Path,
    index: FrameIndex,
    indices: Sequence[int],
    size: tuple[int, int],
    quality: int,
) -> list[bytes]:
    """The frames at ascending, distinct indices, upright, at this width and height."""

    def encode(frame: Frame) -> bytes:
        picture = Image.fromarray(host_rgb(frame, index.track))
        picture = picture.resize(size, Image.Resampling.LANCZOS)
        picture.save(encoded := io.BytesIO(), "JPEG", quality=quality, optimize=True)
        return encoded.getvalue()

    read = reader.frames(path, index, indices)
    read.for_model = False
    async with aclosing(aiter(read)) as frames:
        return [await asyncio.to_thread(encode, frame) async for frame in frames]
