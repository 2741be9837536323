"""Stores uploaded files under their hashes, and checks older ones before their first use."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from telecine_proto import pb
from telecine_server import limits, metrics
from telecine_server.errors import InvalidRequest, OverLimit, TimedOut, UserFacingError
from telecine_server.inputs.media_file import MediaFile, hash_file
from telecine_server.single_flight import Memo
from telecine_server.storage.folder import Folder

Chunks = AsyncIterator[pb.UploadMediaRequest]

_REMEMBERED = 100_000


class Uploads:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.pin = folder.budget.pin
        self._hashes = Memo[str](_REMEMBERED)  # By name and inode.

    def check_size(self, size: int) -> None:
        if size > (limit := self._folder.budget.limit):
            raise OverLimit(f"the file's {size} bytes are over the upload budget of {limit}")

    async def find(self, media_id: str) -> MediaFile | None:
        if not (path := self._folder.find(media_id)):
            return None
        with suppress(OSError), self.pin(media_id):
            version = media_id, path.stat().st_ino
            actual = await self._hashes.get(version, lambda: asyncio.to_thread(hash_file, path))
            if actual == media_id:
                return MediaFile(media_id, path)
            self._hashes.forget(version)
        self._folder.remove(media_id)
        return None

    async def receive(self, chunks: Chunks) -> str:
        first = await _next(chunks)
        if not first or not (size := first.size):
            raise InvalidRequest("the file is empty, or the first message does not give its size")
        self.check_size(size)
        try:
            with self._folder.draft() as draft, self._folder.room_for(draft, size) as fits:
                if not fits:
                    raise OverLimit("the upload budget is taken up by files in use; try again")
                media_id = await _write(draft, first, chunks)
                self._hashes.put((media_id, draft.stat().st_ino), media_id)
                self._folder.publish(draft, media_id)
        except (OSError, OverLimit) as error:
            # gRPC's Python client loses a status that arrives while it is writing.
            with suppress(UserFacingError):
                while (request := await _next(chunks)) and (size := size - len(request.chunk)) > 0:
                    pass
            if isinstance(error, OSError):
                raise OverLimit(f"the server cannot store the upload: {error.strerror}") from error
            raise
        metrics.UPLOADED_BYTES.inc(size)
        return media_id


async def _next(chunks: Chunks) -> pb.UploadMediaRequest | None:
    try:
        async with asyncio.timeout(limits.UPLOAD_SILENCE_SECONDS):
            return await anext(chunks, None)
    except TimeoutError:
        raise TimedOut("the upload stalled, and was dropped") from None


async def _write(path: Path, first: pb.UploadMediaRequest, rest: Chunks) -> str:
    hasher, received = blake3(), 0
    request: pb.UploadMediaRequest | None = first

    def append(file: BinaryIO, chunk: bytes) -> None:
        file.write(chunk)
        hasher.update(chunk)

    with path.open("wb") as file:
        # Each reading of the field copies it.
        while request and (received := received + len(chunk := request.chunk)) <= first.size:
            writing = asyncio.get_running_loop().run_in_executor(None, append, file, chunk)
            try:
                request = await _next(rest)
            finally:
                await writing
    # A cancelled stream ends just as a finished one does.
    if received != first.size:
        raise InvalidRequest(f"the upload has {received} bytes, not the stated {first.size}")
    return hasher.hexdigest()
