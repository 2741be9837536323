"""Remembers what the disk lately had no room for, so that a loop over too much does not flush it.

With plain LRU, the rerun of a benchmark twice the budget evicts each entry just before it is
wanted. Here an entry that comes back takes no room from any that was used after it, so the part
that the first run left stays, and hits. An entry never seen before is always let in.
"""

import os
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from telecine_server.storage.folder import listing, private_folder

_REMEMBERED = 65536
_ONE_VISIT_NS = 600 * 10**9  # The questions on a video are one use of it, not several.


class Evicted:
    """An empty file for each key, whose modification time is the key's last use."""

    def __init__(self, path: Path) -> None:
        self._path = private_folder(path)
        self._keys = OrderedDict((key, stat.st_mtime_ns) for key, stat in listing(path))

    def remember(self, key: str, last_use_ns: int) -> None:
        self._keys[key] = last_use_ns
        self._keys.move_to_end(key)
        with suppress(OSError):
            (self._path / key).touch()
            os.utime(self._path / key, ns=(last_use_ns, last_use_ns))
        if len(self._keys) > _REMEMBERED:
            self.forget(next(iter(self._keys)))

    def forget(self, key: str) -> None:
        if self._keys.pop(key, None) is not None:
            (self._path / key).unlink(missing_ok=True)

    def may_replace(self, key: str, oldest_use_ns: int) -> bool:
        """Whether this key, wanted now, should push out the least recently used entry."""
        if key not in self._keys:
            return True
        last_use, now = self._keys[key], time.time_ns()
        if now - last_use < _ONE_VISIT_NS:
            return False
        self.remember(key, now)
        return last_use - oldest_use_ns > _ONE_VISIT_NS
