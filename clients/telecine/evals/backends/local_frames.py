"""Decodes videos in this process's own workers, for endpoints that take only images."""

import asyncio
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from async_lru import alru_cache

from telecine._transport.wire import sampling_fields
from telecine.errors import RequestError
from telecine.evals.images import local_file
from telecine.evals.store import RunStopped
from telecine.types import FramePlan, Source, Video

if TYPE_CHECKING:
    from telecine_media.reader import MediaReader

_QUALITY = 95


class Frames(NamedTuple):
    """A video's sampled frames, as JPEG files."""

    plan: FramePlan
    images: list[bytes]


class LocalFrames:
    """Samples and decodes videos as a server would. Its workers start with the first video.

    `telecine_media`'s decoders are imported late, since they need the `frames` extra.
    """

    def __init__(self, videos_at_once: int) -> None:
        self._stack, self._starting = AsyncExitStack(), asyncio.Lock()
        self._reader: MediaReader | None = None
        # A video's questions all want its frames at once, and share one decoding of them.
        self.read = alru_cache(2 * videos_at_once)(self._read)

    async def close(self) -> None:
        await self.read.cache_close()
        await self._stack.aclose()

    async def _read(self, video: Video) -> Frames:
        async with self._opened(video.source) as (reader, path):
            from telecine_media.export import sample_jpegs
            from telecine_media.frame_sampling import FrameSampling

            sampling = FrameSampling(**sampling_fields(video))
            plan, images = await sample_jpegs(reader, path, sampling, _QUALITY)
        return Frames(FramePlan(**vars(plan)), images)

    async def preview(self, source: Source, indices: Sequence[int], max_side: int) -> list[bytes]:
        async with self._opened(source) as (reader, path):
            from telecine_media.export import thumbnails

            return await thumbnails(reader, path, indices, max_side)

    @asynccontextmanager
    async def _opened(self, source: Source) -> AsyncIterator[tuple["MediaReader", Path]]:
        from telecine_media.errors import InvalidRequest, OverLimit, UserFacingError

        try:
            reader, file = await self._start(), local_file(source)
            if isinstance(file, Path):
                yield reader, file.resolve()
                return
            with tempfile.TemporaryDirectory(prefix="telecine-") as folder:
                copy = Path(folder, "video")
                await asyncio.to_thread(_unpack, file, copy)
                yield reader, copy
        except InvalidRequest as error:
            raise RequestError("INVALID_ARGUMENT", str(error)) from error
        except OverLimit as error:
            raise RequestError("RESOURCE_EXHAUSTED", str(error)) from error
        except UserFacingError as error:
            raise RequestError("INTERNAL", str(error)) from error

    async def _start(self) -> "MediaReader":
        async with self._starting:
            if not self._reader:
                try:
                    from telecine_media.reader import open_reader
                except ModuleNotFoundError as error:
                    raise RunStopped(
                        "sending videos to an endpoint needs telecine's frames extra, "
                        f"and {error.name} is not installed"
                    ) from error
                self._reader = await self._stack.enter_async_context(open_reader("pyav"))
        return self._reader


def _unpack(member: zipfile.Path, target: Path) -> None:
    try:
        with member.open("rb") as packed, target.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise RequestError("INVALID_ARGUMENT", f"cannot read {member}: {error}") from error
