"""Gets local files to the server, once each."""

import asyncio
import hashlib
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import grpc
from blake3 import blake3

from telecine.errors import RequestError
from telecine.query import LocalFile, MediaId
from telecine_proto import pb, rpc

_CHUNK_BYTES = 2**20
# More would only share the same disk and link, and delay the first file.
_AT_ONCE = 2


class _Version(NamedTuple):
    """Tells a file from others, and from itself once it has changed."""

    size: int
    marks: Hashable

    @classmethod
    def of(cls, file: Path | zipfile.Path) -> "_Version":
        if isinstance(file, zipfile.Path):
            entry = file.root.getinfo(file.at)
            return cls(entry.file_size, (str(file), entry.CRC))
        stat = file.stat()
        return cls(stat.st_size, (file, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))


class Uploads:
    def __init__(self, stub: "rpc.InferenceServiceAsyncStub") -> None:
        self._stub = stub
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._locks = defaultdict[_Version, asyncio.Lock](asyncio.Lock)
        self._ids: dict[_Version, str] = {}

    async def ensure(self, source: LocalFile, recheck: bool = False) -> MediaId:
        """`recheck` asks again about a file that the server had earlier."""
        with _reading(source):
            file = source if isinstance(source, zipfile.Path) else Path(source).resolve()
            version = _Version.of(file)
            async with self._locks[version]:
                if recheck or version not in self._ids:
                    async with self._turns:
                        self._ids[version] = await self._deliver(file, version)
        return MediaId(self._ids[version])

    async def _deliver(self, file: Path | zipfile.Path, version: _Version) -> str:
        if not version.size:
            raise RequestError("INVALID_ARGUMENT", f"{file} is empty")
        media_id = self._ids.get(version) or await asyncio.to_thread(_hash, file)
        # The path is only a hint, so a name that is not Unicode may go mangled.
        path = str(file).encode(errors="replace").decode() if isinstance(file, Path) else ""
        search = pb.FindMediaRequest(media_id=media_id, path=path, size=version.size)
        if (await self._stub.FindMedia(search)).found:
            return media_id
        call = self._stub.UploadMedia()
        try:
            # A write to a call that the server has refused fails; the call's status says why.
            with file.open("rb") as stream, suppress(asyncio.InvalidStateError):
                while chunk := await asyncio.to_thread(stream.read, _CHUNK_BYTES):
                    await call.write(pb.UploadMediaRequest(chunk=chunk, size=version.size))
                await call.done_writing()
            stored: str = (await call).media_id
        except grpc.aio.AioRpcError as error:
            # This is all that gRPC says when the connection goes in the middle of a write.
            if error.code() == grpc.StatusCode.INTERNAL and "from Core" in str(error.details()):
                raise RequestError(
                    "UNAVAILABLE", f"the server went away while {file} was sent"
                ) from None
            raise
        finally:
            call.cancel()
        if stored != media_id:
            raise RequestError("ABORTED", f"{file} changed while it was being uploaded")
        return stored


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
