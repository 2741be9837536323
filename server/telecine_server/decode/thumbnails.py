"""Small pictures of chosen frames, for showing people what a model saw."""

import asyncio
import io
from collections.abc import Sequence
from contextlib import aclosing

from PIL import Image

from telecine_server.decode.decoder import Frame
from telecine_server.decode.index import Track
from telecine_server.decode.reader import MediaReader
from telecine_server.decode.rgb import host_rgb
from telecine_server.errors import InvalidRequest
from telecine_server.media.file import MediaFile

_MAX_FRAMES, _MAX_SIDE, _DEFAULT_SIDE, _QUALITY = 64, 1024, 192, 70
_AT_ONCE = 2


class Thumbnails:
    def __init__(self, reader: MediaReader) -> None:
        self._reader = reader
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def make(self, file: MediaFile, indices: Sequence[int], max_side: int) -> list[bytes]:
        """One JPEG for each index, in the same order."""
        if not 1 <= len(indices) <= _MAX_FRAMES or max_side > _MAX_SIDE:
            raise InvalidRequest(
                f"ask for 1 to {_MAX_FRAMES} frames, of at most {_MAX_SIDE} pixels a side"
            )
        async with self._turns:
            index = await self._reader.index(file.path)
            if max(indices) >= index.frame_count:
                raise InvalidRequest(f"no frame {max(indices)}: the video has {index.frame_count}")
            wanted, side = sorted(set(indices)), max_side or _DEFAULT_SIDE
            read = self._reader.frames(file.path, index, wanted)
            read.for_model = False
            async with aclosing(aiter(read)) as frames:
                made = [await asyncio.to_thread(_jpeg, f, index.track, side) async for f in frames]
        return [made[wanted.index(frame)] for frame in indices]


def _jpeg(frame: Frame, track: Track, max_side: int) -> bytes:
    picture, encoded = Image.fromarray(host_rgb(frame, track)), io.BytesIO()
    picture.thumbnail((max_side, max_side))
    picture.save(encoded, "JPEG", quality=_QUALITY, optimize=True)
    return encoded.getvalue()
