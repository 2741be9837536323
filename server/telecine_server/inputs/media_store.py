"""Finds a request's media among the uploads or under the media roots."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from telecine_media.signature import Signature
from telecine_server.config import MAX_LOCATED
from telecine_server.core import MediaPath, MediaSource, UploadChunk
from telecine_server.errors import Forbidden, InvalidRequest, NotFound, UserFacingError
from telecine_server.inputs.uploads import Uploads
from telecine_server.single_flight import Memo
from telecine_server.storage.folder import Folder
from telecine_server.storage.media_file import MediaFile, hash_file

_KEPT_HASHES = 100_000
_MEDIA_ID = re.compile("[0-9a-f]{64}")


class MediaStore:
    """The files that the server can read, each named by the hash of its bytes."""

    def __init__(self, uploads: Folder, roots: list[Path]) -> None:
        self._uploads = Uploads(uploads)
        self._roots = [root.resolve() for root in roots]
        self._hashes = Memo[str](_KEPT_HASHES)
        self._in_place = Memo[MediaFile](_KEPT_HASHES)  # Files under a root, by id.

    async def upload(self, chunks: AsyncIterator[UploadChunk]) -> str:
        """Stores a file, and returns its id."""
        return await self._uploads.receive(chunks)

    async def has(self, media_id: str, client_path: str, size: int) -> bool:
        """Whether the id can be used, perhaps because the client's own file is under a root."""
        if client_path and not await self._find(media_id):
            with suppress(UserFacingError):
                await self._under_root(client_path)
        if await self._find(media_id):
            return True
        self._uploads.check_size(size)
        return False

    async def locate(self, media_ids: Sequence[str]) -> list[str]:
        """Returns those of the ids that this server has been given. No file is read."""
        if len(media_ids) > MAX_LOCATED:
            raise InvalidRequest(f"{len(media_ids)} media ids are over the limit of {MAX_LOCATED}")
        well_formed = filter(_MEDIA_ID.fullmatch, media_ids)
        stored = await asyncio.to_thread(self._uploads.stored_among, well_formed)
        return [each for each in media_ids if each in stored or self._in_place.peek(each)]

    @asynccontextmanager
    async def open(self, source: MediaSource) -> AsyncIterator[MediaFile]:
        """Keeps the file from this server's eviction until the block ends."""
        if isinstance(source, MediaPath):
            yield await self._under_root(source.path)
            return
        with self._uploads.pin(source.id):
            file = await self._find(source.id)
            if not file:
                raise NotFound(f"unknown media id {source.id}: upload the file first")
            yield file

    async def _find(self, media_id: str) -> MediaFile | None:
        if not _MEDIA_ID.fullmatch(media_id):
            raise NotFound(
                f"unknown media id {media_id[:80]!r}: an id is 64 lower-case hexadecimal digits"
            )
        file = self._in_place.peek(media_id)
        if file and file.is_unchanged():
            return file
        self._in_place.forget(media_id)
        return await self._uploads.find(media_id)

    async def _under_root(self, name: str) -> MediaFile:
        if "\0" in name:
            raise InvalidRequest("a path cannot hold a NUL character")
        shown = repr(name[:200])
        # Links and ".." are resolved before the check, so neither leads outside a root.
        resolved = [Path(os.path.realpath(root / name)) for root in self._roots]
        inside = [path for path in resolved if any(map(path.is_relative_to, self._roots))]
        if not inside:
            raise Forbidden(f"{shown} is not under a --media-root of the server")
        try:
            path = next(filter(Path.is_file, inside), None)
            if not path:
                raise NotFound(f"no file {shown} under the server's media roots")
            signature = Signature.of(path)
            media_id = await self._hashes.get(
                (path, signature), lambda: asyncio.to_thread(hash_file, path)
            )
        except OSError as error:
            raise InvalidRequest(f"the server cannot read {shown}: {error.strerror}") from error
        return self._in_place.put(media_id, MediaFile(media_id, path, signature))
