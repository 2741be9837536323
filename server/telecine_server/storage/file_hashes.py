"""Remembers the hashes of large files, so that a start need not read all the weights again."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock

from blake3 import blake3

from telecine_media.signature import Signature
from telecine_server.storage.folder import Folder
from telecine_server.storage.media_file import hash_file

_LIMIT = 2**18  # About 4,000 hashes.
_LEAST_BYTES = 2**24
# A file's times are this coarse on some file systems, so a newer one may change and keep them.
_SETTLED_NS = 2 * 10**9
_THREADS = 8


class FileHashes:
    """Keeps each hash under the file's path and signature."""

    def __init__(self, cache_dir: Path) -> None:
        self._path, self._lock = cache_dir / "hashes-v1", Lock()
        self._folder: Folder | None = None

    def of(self, paths: list[Path]) -> list[str]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(self._hash, paths))

    def _hash(self, path: Path) -> str:
        signature = Signature.of(path)
        if signature.size < _LEAST_BYTES or time.time_ns() - signature.changed_ns < _SETTLED_NS:
            return hash_file(path)
        name = blake3(repr((str(path.resolve()), *signature)).encode()).hexdigest()
        with self._lock, suppress(OSError):
            self._folder = self._folder or Folder(self._path, _LIMIT)
            stored = self._folder.find(name)
            if stored and re.fullmatch(b"[0-9a-f]{64}", known := stored.read_bytes()):
                return known.decode()
        made = hash_file(path)
        if self._folder and Signature.of(path) == signature:
            with self._lock, suppress(OSError), self._folder.draft() as draft:
                draft.write_text(made)
                self._folder.publish(draft, name)
        return made
