"""Names the user's files by their content, reading each once however many replicas get it."""

import asyncio
import hashlib
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from telecine.errors import RequestError
from telecine.types import LocalFile, MediaId, ServerPath, Source

HASHED_AT_ONCE = min(os.cpu_count() or 1, 8)


class HashedFile(NamedTuple):
    file: Path | zipfile.Path
    size: int
    id: str


class LocalFiles:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(HASHED_AT_ONCE)
        self._locks = defaultdict[Hashable, asyncio.Lock](asyncio.Lock)
        self._hashed: dict[Hashable, HashedFile] = {}

    async def hashed(self, source: LocalFile) -> HashedFile:
        with reading(source):
            size, _ = version = _version(source)
            if version not in self._hashed:
                async with self._locks[version], self._turns:
                    if version not in self._hashed:
                        self._hashed[version] = await asyncio.to_thread(_hash, source, size)
        return self._hashed[version]

    async def key(self, source: Source) -> str:
        """What decides the replica that a file goes to."""
        if isinstance(source, ServerPath):
            return source.path
        return (source if isinstance(source, MediaId) else await self.hashed(source)).id


def _version(source: LocalFile) -> tuple[int, Hashable]:
    """The size, and what tells the file from others and from itself once it has changed."""
    if isinstance(source, zipfile.Path):
        entry = source.root.getinfo(source.at)
        return entry.file_size, (str(source), entry.CRC)
    name = os.fspath(source)
    stat = os.stat(name)  # noqa: PTH116  This runs for every query, and a Path costs more.
    return stat.st_size, (name, stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)


def _hash(source: LocalFile, size: int) -> HashedFile:
    file = source if isinstance(source, zipfile.Path) else Path(source).resolve()
    if not size:
        raise RequestError("INVALID_ARGUMENT", f"{file} is empty")
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, blake3)  # type: ignore[call-overload]
    return HashedFile(file, size, digest.hexdigest())


@contextmanager
def reading(source: LocalFile) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, KeyError) as error:
        raise RequestError("NOT_FOUND", f"no such file: {source}") from error
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError("INVALID_ARGUMENT", f"cannot read {source}: {reason}") from error
