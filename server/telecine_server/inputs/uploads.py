"""Stores uploaded files under their hashes, and checks older ones before their first use."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from telecine_media.errors import shortage_behind
from telecine_server import metrics
from telecine_server.config import UPLOAD_STALL_TIMEOUT_S
from telecine_server.core import UploadChunk
from telecine_server.errors import InvalidRequest, OverLimit, TimedOut, UserFacingError
from telecine_server.single_flight import Memo
from telecine_server.storage.folder import Folder
from telecine_server.storage.media_file import MediaFile, hash_file

log = logging.getLogger(__name__)

_KEPT_HASHES = 100_000
_NO_ROOM = "the upload budget is taken up by files in use; try again"


class Uploads:
    """The folder of uploaded files, within its byte budget."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.pin = folder.budget.pin
        self.stored_among = folder.among
        self._hashes = Memo[str](_KEPT_HASHES)  # By `_version`.

    def check_size(self, size: int) -> None:
        limit = self._folder.budget.limit
        if size > limit:
            raise OverLimit(f"the file's {size} bytes are over the upload budget of {limit}")

    async def find(self, media_id: str) -> MediaFile | None:
        """Returns the stored file. Only one whose bytes do not match its name is removed.

        One that cannot be read counts as missing, so that a client can replace it.
        """
        path = self._folder.find(media_id)
        if not path:
            return None
        try:
            with self.pin(media_id):
                version = _version(media_id, path)
                actual = await self._hashes.get(version, lambda: asyncio.to_thread(hash_file, path))
            if actual == media_id:
                return MediaFile(media_id, path)
            self._hashes.forget(version)
            if _version(media_id, path) == version:  # A good copy may have replaced it meanwhile.
                log.warning("dropping the damaged upload %s", media_id)
                self._folder.remove(media_id)
        except FileNotFoundError:
            pass  # Another server has just evicted it.
        except OSError as error:
            if shortage_behind(error):
                raise
            log.warning("the upload %s cannot be read: %s", media_id, error.strerror)
        return None

    async def receive(self, chunks: AsyncIterator[UploadChunk]) -> str:
        """Stores a file, and returns its id."""
        first = await _next_chunk(chunks)
        if not first or not first.file_size:
            raise InvalidRequest("the file is empty, or the first message does not give its size")
        size = first.file_size
        self.check_size(size)
        try:
            if not self._folder.budget.has_room(size):
                raise OverLimit(_NO_ROOM)
            # Only bytes that have arrived are counted: the stated size may never come.
            with self._folder.draft() as draft:
                make_room = partial(self._folder.make_room, draft)
                media_id = await _write(draft, first, chunks, make_room)
                self._hashes.put(_version(media_id, draft), media_id)
                if not self._folder.publish(draft, media_id):
                    raise OverLimit(_NO_ROOM)
        except (OSError, OverLimit) as error:
            await _discard(chunks, size)
            if isinstance(error, OSError):
                raise OverLimit(
                    f"the server cannot store the upload: {error.strerror}. Give it a --cache-dir "
                    "that it can write to, or put the file under a --media-root"
                ) from error
            raise
        metrics.UPLOADED_BYTES.inc(size)
        return media_id


def _version(media_id: str, path: Path) -> tuple[str, int, int]:
    """Tells one stored copy from another. Its times cannot, since every use changes them."""
    stat = path.stat()
    return media_id, stat.st_ino, stat.st_size


async def _next_chunk(chunks: AsyncIterator[UploadChunk]) -> UploadChunk | None:
    try:
        async with asyncio.timeout(UPLOAD_STALL_TIMEOUT_S):
            return await anext(chunks, None)
    except TimeoutError:
        raise TimedOut("the upload stalled, and was dropped") from None


async def _discard(chunks: AsyncIterator[UploadChunk], max_bytes: int) -> None:
    """Reads the rest, since a client may lose an error that arrives while it is still writing."""
    with suppress(UserFacingError):
        while max_bytes > 0 and (chunk := await _next_chunk(chunks)):
            max_bytes -= len(chunk.data)


async def _write(
    path: Path,
    first: UploadChunk,
    rest: AsyncIterator[UploadChunk],
    make_room: Callable[[int], bool],
) -> str:
    """Writes and hashes each chunk while the next arrives, and returns the hash."""
    hasher, received = blake3(), 0
    chunk: UploadChunk | None = first

    def append(file: BinaryIO, data: bytes) -> None:
        file.write(data)
        hasher.update(data)

    with path.open("wb") as file:
        while chunk:
            received += len(chunk.data)
            if received > first.file_size:
                break
            if not make_room(received):
                raise OverLimit(_NO_ROOM)
            writing = asyncio.get_running_loop().run_in_executor(None, append, file, chunk.data)
            try:
                chunk = await _next_chunk(rest)
            finally:
                await writing
    # A cancelled stream ends just as a finished one does.
    if received != first.file_size:
        raise InvalidRequest(f"the upload has {received} bytes, not the stated {first.file_size}")
    return hasher.hexdigest()
