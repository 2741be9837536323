"""Finds a request's media among the uploads or under the media roots."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from telecine_media.signature import Signature
from telecine_proto import pb
from telecine_server.errors import Forbidden, InvalidRequest, NotFound, UserFacingError
from telecine_server.inputs.media_file import MediaFile, hash_file
from telecine_server.inputs.uploads import Uploads
from telecine_server.limits import MAX_LOCATED
from telecine_server.single_flight import Memo
from telecine_server.storage.folder import Folder

_REMEMBERED_HASHES = 100_000
_MEDIA_ID = re.compile("[0-9a-f]{64}")


class MediaStore:
    def __init__(self, uploads: Folder, roots: list[Path]) -> None:
        self._uploads = Uploads(uploads)
        self.upload, self._stored = self._uploads.receive, uploads.among
        self._roots = [root.resolve() for root in roots]
        self._hashes = Memo[str](_REMEMBERED_HASHES)
        self._in_place = Memo[MediaFile](_REMEMBERED_HASHES)

    async def has(self, media_id: str, client_path: str, size: int) -> bool:
        """Whether the id can be used, perhaps because the client's own file is under a root."""
        if client_path and not await self._find(media_id):
            with suppress(UserFacingError):
                await self._under_root(client_path)
        if await self._find(media_id):
            return True
        self._uploads.check_size(size)
        return False

    async def among(self, media_ids: Sequence[str]) -> list[str]:
        """Those that this server has been given. No file is read."""
        if len(media_ids) > MAX_LOCATED:
            raise InvalidRequest(f"{len(media_ids)} media ids are over the limit of {MAX_LOCATED}")
        stored = await asyncio.to_thread(self._stored, filter(_MEDIA_ID.fullmatch, media_ids))
        return [each for each in media_ids if each in stored or self._in_place.peek(each)]

    @asynccontextmanager
    async def open(self, media: pb.Media) -> AsyncIterator[MediaFile]:
        """The file, safe from this server's eviction until the block ends."""
        match media.WhichOneof("source"):
            case "path":
                yield await self._under_root(media.path)
            case "id":
                with self._uploads.pin(media.id):
                    if not (file := await self._find(media.id)):
                        raise NotFound(f"unknown media id {media.id}: upload the file first")
                    yield file
            case _:
                raise InvalidRequest("an image or video has neither a media id nor a path")

    async def _find(self, media_id: str) -> MediaFile | None:
        if not _MEDIA_ID.fullmatch(media_id):
            raise NotFound(
                f"unknown media id {media_id[:80]!r}: an id is 64 lower-case hexadecimal digits"
            )
        if (file := self._in_place.peek(media_id)) and file.is_unchanged():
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
            if not (path := next(filter(Path.is_file, inside), None)):
                raise NotFound(f"no file {shown} under the server's media roots")
            signature = Signature.of(path)
            media_id = await self._hashes.get(
                (path, signature), lambda: asyncio.to_thread(hash_file, path)
            )
        except OSError as error:
            raise InvalidRequest(f"the server cannot read {shown}: {error.strerror}") from error
        return self._in_place.put(media_id, MediaFile(media_id, path, signature))
