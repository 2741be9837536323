"""Finds a request's media among the uploads or under the media roots."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from telecine_proto import pb
from telecine_server import metrics
from telecine_server.errors import Forbidden, InvalidRequest, NotFound, OverLimit, ServerError
from telecine_server.media.file import MediaFile, Signature, hash_file
from telecine_server.single_flight import Memo
from telecine_server.storage.folder import Folder

_REMEMBERED_HASHES = 100_000


class MediaStore:
    def __init__(self, uploads: Folder, roots: list[Path]) -> None:
        self._uploads = uploads
        self._roots = [root.resolve() for root in roots]
        self._hashes = Memo[str](_REMEMBERED_HASHES)
        self._in_place: dict[str, MediaFile] = {}

    async def upload(self, requests: AsyncIterator[pb.UploadMediaRequest]) -> str:
        request = await anext(requests, None)
        if not request or not (size := request.size):
            raise InvalidRequest("the file is empty, or the first message does not give its size")
        self._check_size(size)
        hasher, received = blake3(), 0

        def append(file: BinaryIO, chunk: bytes) -> None:
            file.write(chunk)
            hasher.update(chunk)

        try:
            with self._uploads.draft() as draft:
                with draft.open("wb") as file:
                    while request and (received := received + len(request.chunk)) <= size:
                        await asyncio.to_thread(append, file, request.chunk)
                        request = await anext(requests, None)
                # A cancelled stream ends just as a finished one does.
                if received != size:
                    raise InvalidRequest(f"the upload has {received} bytes, not the stated {size}")
                if not self._uploads.publish(draft, hasher.hexdigest()):
                    raise OverLimit("the upload budget is taken up by files in use; try again")
        except OSError as error:
            # gRPC's Python client loses a status that arrives while it is writing.
            async for _ in requests:
                pass
            raise OverLimit(f"the server cannot store the upload: {error.strerror}") from error
        metrics.UPLOADED_BYTES.inc(size)
        return hasher.hexdigest()

    def _check_size(self, size: int) -> None:
        if size > (limit := self._uploads.budget.limit):
            raise OverLimit(f"the file's {size} bytes are over the upload budget of {limit}")

    async def has(self, media_id: str, client_path: str, size: int) -> bool:
        """Whether the id can be used, perhaps because the client's own file is under a root."""
        if client_path and not self._find(media_id):
            with suppress(ServerError):
                await self._under_root(client_path)
        if self._find(media_id):
            return True
        self._check_size(size)
        return False

    @asynccontextmanager
    async def open(self, media: pb.Media) -> AsyncIterator[MediaFile]:
        """The file, safe from eviction until the block ends."""
        match media.WhichOneof("source"):
            case "path":
                yield await self._under_root(media.path)
            case "id":
                if not (file := self._find(media.id)):
                    raise NotFound(f"unknown media id {media.id}: upload the file first")
                with self._uploads.budget.pin(media.id):
                    yield file
            case _:
                raise InvalidRequest("an image or video has neither a media id nor a path")

    def _find(self, media_id: str) -> MediaFile | None:
        if not re.fullmatch("[0-9a-f]{64}", media_id):
            raise NotFound(
                f"unknown media id {media_id[:80]!r}: an id is 64 lower-case hexadecimal digits"
            )
        if (file := self._in_place.get(media_id)) and file.is_unchanged():
            return file
        self._in_place.pop(media_id, None)
        path = self._uploads.find(media_id)
        return MediaFile(media_id, path) if path else None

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
        file = self._in_place[media_id] = MediaFile(media_id, path, signature)
        return file
