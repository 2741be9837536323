"""Stores uploaded files under their hashes, and checks older ones before their first use."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from telecine_server import metrics
from telecine_server.config import UPLOAD_STALL_TIMEOUT_S
from telecine_server.core import UploadChunk
from telecine_server.errors import InvalidRequest, OverLimit, TimedOut, UserFacingError
from telecine_server.single_flight import Memo
from telecine_server.storage.folder import Folder
from telecine_server.storage.media_file import MediaFile, hash_file

_KEPT_HASHES = 100_000


class Uploads:
    """The folder of uploaded files, within its byte budget."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.pin = folder.budget.pin
        self.stored_among = folder.among
        self._hashes = Memo[str](_KEPT_HASHES)  # By name and inode.

    def check_size(self, size: int) -> None:
        limit = self._folder.budget.limit
        if size > limit:
            raise OverLimit(f"the file's {size} bytes are over the upload budget of {limit}")

    async def find(self, media_id: str) -> MediaFile | None:
        """Returns the stored file. One whose bytes do not match its name is removed."""
        path = self._folder.find(media_id)
        if not path:
            return None
        with suppress(OSError), self.pin(media_id):
            version = media_id, path.stat().st_ino
            actual = await self._hashes.get(version, lambda: asyncio.to_thread(hash_file, path))
            if actual == media_id:
                return MediaFile(media_id, path)
            self._hashes.forget(version)
        self._folder.remove(media_id)
        return None

    async def receive(self, chunks: AsyncIterator[UploadChunk]) -> str:
        """Stores a file, and returns its id."""
        first = await _next_chunk(chunks)
        if not first or not first.file_size:
            raise InvalidRequest("the file is empty, or the first message does not give its size")
        size = first.file_size
        self.check_size(size)
        try:
            with self._folder.draft() as draft, self._folder.room_for(draft, size) as fits:
                if not fits:
                    raise OverLimit("the upload budget is taken up by files in use; try again")
                media_id = await _write(draft, first, chunks)
                self._hashes.put((media_id, draft.stat().st_ino), media_id)
                self._folder.publish(draft, media_id)
        except (OSError, OverLimit) as error:
            await _discard(chunks, size)
            if isinstance(error, OSError):
                raise OverLimit(f"the server cannot store the upload: {error.strerror}") from error
            raise
        metrics.UPLOADED_BYTES.inc(size)
        return media_id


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


async def _write(path: Path, first: UploadChunk, rest: AsyncIterator[UploadChunk]) -> str:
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
            writing = asyncio.get_running_loop().run_in_executor(None, append, file, chunk.data)
            try:
                chunk = await _next_chunk(rest)
            finally:
                await writing
    # A cancelled stream ends just as a finished one does.
    if received != first.file_size:
        raise InvalidRequest(f"the upload has {received} bytes, not the stated {first.file_size}")
    return hasher.hexdigest()
