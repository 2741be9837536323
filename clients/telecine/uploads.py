"""Gets local files to the server, once each."""

import asyncio
import hashlib
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from telecine.errors import RequestError
from telecine.query import LocalFile, MediaId
from telecine_proto import pb, rpc

_CHUNK_BYTES = 2**20
# More would only share the same disk and link, and delay the first file.
_AT_ONCE = 2


class Uploads:
    def __init__(self, stub: "rpc.InferenceServiceAsyncStub") -> None:
        self._stub = stub
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._locks = defaultdict[Hashable, asyncio.Lock](asyncio.Lock)
        self._ids: dict[Hashable, str] = {}

    async def ensure(self, source: LocalFile, recheck: bool = False) -> MediaId:
        """`recheck` asks again about a file that the server had earlier."""
        with _reading(source):
            file = source if isinstance(source, zipfile.Path) else Path(source).resolve()
            version = _version(file)
            async with self._locks[version]:
                if recheck or version not in self._ids:
                    async with self._turns:
                        self._ids[version] = await self._deliver(file, self._ids.get(version))
        return MediaId(self._ids[version])

    async def _deliver(self, file: Path | zipfile.Path, media_id: str | None) -> str:
        media_id = media_id or await asyncio.to_thread(_hash, file)
        # The path is only a hint, so a name that is not Unicode may go mangled.
        path = str(file).encode(errors="replace").decode() if isinstance(file, Path) else ""
        if (await self._stub.FindMedia(pb.FindMediaRequest(media_id=media_id, path=path))).found:
            return media_id
        call = self._stub.UploadMedia()
        try:
            # A write to a call that the server has refused fails; the call's status says why.
            with file.open("rb") as stream, suppress(asyncio.InvalidStateError):
                while chunk := await asyncio.to_thread(stream.read, _CHUNK_BYTES):
                    await call.write(pb.UploadMediaRequest(chunk=chunk))
                await call.done_writing()
            stored: str = (await call).media_id
        finally:
            call.cancel()
        if stored != media_id:
            raise RequestError("ABORTED", f"{file} changed while it was being uploaded")
        return stored


def _version(file: Path | zipfile.Path) -> Hashable:
    if isinstance(file, zipfile.Path):
        entry = file.root.getinfo(file.at)
        return str(file), entry.CRC, entry.file_size
    stat = file.stat()
    return file, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _hash(file: Path | zipfile.Path) -> str:
    with file.open("rb") as stream:
        return str(hashlib.file_digest(stream, blake3).hexdigest())  # type: ignore[call-overload]


@contextmanager
def _reading(source: LocalFile) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, KeyError) as error:
        raise RequestError("NOT_FOUND", f"no such file: {source}") from error
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError("INVALID_ARGUMENT", f"cannot read {source}: {reason}") from error
