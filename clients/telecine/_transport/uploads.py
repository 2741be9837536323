"""Hashes the user's files, and uploads each at most once to a server."""

import asyncio
import errno
import hashlib
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import grpc
from async_lru import alru_cache
from blake3 import blake3

from telecine.errors import RequestError
from telecine.types import LocalFile, MediaId, ServerPath, Source
from telecine_proto import pb, rpc

HASHED_AT_ONCE = min(os.cpu_count() or 1, 8)
# More would only share the same disk and network, and delay the first file.
_UPLOADED_AT_ONCE = 2
_CHUNK_BYTES = 2**20


class HashedFile(NamedTuple):
    path: Path | zipfile.Path
    size: int
    id: str


class FileHasher:
    """Names files by their content, reading each once however many replicas get it."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(HASHED_AT_ONCE)
        self._hash_once = alru_cache(None, key=lambda file, size, version: version)(self._hash)

    async def hash(self, file: LocalFile) -> HashedFile:
        with _read_errors(file):
            return await self._hash_once(file, *_stat(file))

    async def routing_key(self, source: Source) -> str:
        """Returns the key that decides which replica a file goes to."""
        if isinstance(source, ServerPath):
            return source.path
        if isinstance(source, MediaId):
            return source.id
        return (await self.hash(source)).id

    async def _hash(self, file: LocalFile, size: int, version: Hashable) -> HashedFile:
        async with self._slots:
            return await asyncio.to_thread(_hash_file, file, size)


class Uploader:
    """Makes sure that one server has the files that its requests name."""

    def __init__(self, stub: "rpc.InferenceServiceAsyncStub") -> None:
        self._stub = stub
        self._slots = asyncio.Semaphore(_UPLOADED_AT_ONCE)
        self._on_server: set[str] = set()
        # Not an async memo: the server may drop a file at any time, and a lock costs less.
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def ensure(self, file: HashedFile, recheck: bool = False) -> None:
        """`recheck` asks again about a file that the server had earlier."""
        async with self._locks[file.id]:
            if file.id in self._on_server and not recheck:
                return
            if not await self._server_has(file):
                async with self._slots:
                    with _read_errors(file.path):
                        await self._send(file)
            self._on_server.add(file.id)

    async def _server_has(self, file: HashedFile) -> bool:
        # The path is only a hint, so a name that is not Unicode may be mangled.
        path = str(file.path) if isinstance(file.path, Path) else ""
        request = pb.FindMediaRequest(
            media_id=file.id, path=path.encode(errors="replace").decode(), size=file.size
        )
        return bool((await self._stub.FindMedia(request)).found)

    async def _send(self, file: HashedFile) -> None:
        call = self._stub.UploadMedia()
        try:
            # A write to a call that the server has refused fails; the call's status says why.
            with file.path.open("rb") as stream, suppress(asyncio.InvalidStateError):
                while chunk := await asyncio.to_thread(stream.read, _CHUNK_BYTES):
                    await call.write(pb.UploadMediaRequest(chunk=chunk, size=file.size))
                await call.done_writing()
            stored_id: str = (await call).media_id
        except grpc.aio.AioRpcError as error:
            # This is all that gRPC says when the connection drops in the middle of a write.
            if error.code() == grpc.StatusCode.INTERNAL and "from Core" in str(error.details()):
                raise RequestError(
                    "UNAVAILABLE", f"the server went away while {file.path} was sent"
                ) from None
            raise
        finally:
            call.cancel()
        if stored_id != file.id:
            raise RequestError("ABORTED", f"{file.path} changed while it was being uploaded")


def _stat(file: LocalFile) -> tuple[int, Hashable]:
    """Returns a file's size, and a version that identifies the file and changes when it does."""
    if isinstance(file, zipfile.Path):
        entry = file.root.getinfo(file.at)
        return entry.file_size, (str(file), entry.file_size, entry.CRC)
    name = os.fspath(file)
    stat = os.stat(name)  # noqa: PTH116  This runs for every query, and a Path costs more.
    version = name, stat.st_size, stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
    return stat.st_size, version


def _hash_file(file: LocalFile, size: int) -> HashedFile:
    path = file if isinstance(file, zipfile.Path) else Path(file).resolve()
    if not size:
        raise RequestError("INVALID_ARGUMENT", f"{path} is empty")
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, blake3)  # type: ignore[call-overload]
    return HashedFile(path, size, digest.hexdigest())


@contextmanager
def _read_errors(file: LocalFile) -> Iterator[None]:
    """Raises the errors of reading a file as RequestError."""
    try:
        yield
    except (FileNotFoundError, KeyError) as error:
        raise RequestError("NOT_FOUND", f"no such file: {file}") from error
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):  # The file is not bad.
            message = f"this client cannot open {file}: {reason}. Try again, or raise ulimit -n"
            raise RequestError("RESOURCE_EXHAUSTED", message) from error
        raise RequestError("INVALID_ARGUMENT", f"cannot read {file}: {reason}") from error
