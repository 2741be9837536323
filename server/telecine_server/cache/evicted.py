"""Remembers the disk cache's evictions, so that a benchmark larger than it still gets hits.

With plain LRU, the rerun of a benchmark twice the budget evicts each entry just before it is
wanted. Here an evicted entry that comes back may not evict one that was used after it, so the part
that the first run left stays, and hits. An entry never seen before is always admitted.
"""

import os
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from telecine_server.storage.folder import listing, private_folder

_MAX_KEYS = 65536
# Uses this close together, such as the questions on one video, count as a single use.
_SAME_USE_NS = 600 * 10**9


class EvictionHistory:
    """Stores each evicted key as an empty file, whose modification time is the key's last use."""

    def __init__(self, path: Path) -> None:
        self._path = path
        private_folder(path)
        self._keys = OrderedDict((key, stat.st_mtime_ns) for key, stat in listing(path))

    def remember(self, key: str, last_use_ns: int) -> None:
        self._keys[key] = last_use_ns
        self._keys.move_to_end(key)
        with suppress(OSError):
            (self._path / key).touch()
            os.utime(self._path / key, ns=(last_use_ns, last_use_ns))
        if len(self._keys) > _MAX_KEYS:
            self.forget(next(iter(self._keys)))

    def forget(self, key: str) -> None:
        if self._keys.pop(key, None) is not None:
            with suppress(OSError):
                (self._path / key).unlink()

    def may_replace(self, key: str, oldest_use_ns: int) -> bool:
        """Whether this key, wanted now, should evict the least recently used entry."""
        if key not in self._keys:
            return True
        last_use, now = self._keys[key], time.time_ns()
        if now - last_use < _SAME_USE_NS:
            return False
        self.remember(key, now)
        return last_use - oldest_use_ns > _SAME_USE_NS
