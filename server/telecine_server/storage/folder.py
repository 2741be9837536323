"""A private folder of whole files, kept within a byte budget across restarts and servers."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from telecine_server.storage.budget import Budget

_DRAFT = ".draft-"
# A hidden file this new is kept even if it is unlocked: a library's temporary file takes no lock.
_NEW_DRAFT_SECONDS = 10
_RESCAN_SHARE_OF_TIME = 0.02


def private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path


def listing(path: Path) -> list[tuple[str, os.stat_result]]:
    """Lists the files, least recently used first. Another server may be removing some meanwhile."""
    found = []
    for entry in os.scandir(path):
        with suppress(FileNotFoundError):
            found.append((entry.name, entry.stat()))
    return sorted(found, key=lambda file: file[1].st_mtime_ns)


class Folder:
    """An LRU store of files that several servers may share.

    A file is written as a hidden draft and published by renaming it, so readers see only whole
    files. A file's modification time records its last use.
    """

    def __init__(
        self, path: Path, limit: int, on_evict: Callable[[str, int], None] | None = None
    ) -> None:
        """`on_evict` gets each evicted file's name and when it was last used, in nanoseconds."""
        self._path = private_folder(path)
        self._on_evict = on_evict
        self.budget = Budget(limit, self._evict)
        self._next_rescan = 0.0
        if limit:  # A server run with this folder turned off leaves it as it is.
            self._rescan()

    def _rescan(self) -> None:
        """Counts what other servers have written and removed, unless that was done just now."""
        started = time.monotonic()
        if started < self._next_rescan:
            return
        files = dict(listing(private_folder(self._path)))
        for name in self.budget.keys() - files.keys():
            self.budget.forget(name)
        for name, stat in files.items():
            if name.startswith("."):
                self._remove_if_abandoned(name, stat)
            elif name not in self.budget.keys():  # noqa: SIM118
                self.budget.admit(name, stat.st_size)
        self._next_rescan = started + (time.monotonic() - started) / _RESCAN_SHARE_OF_TIME

    def _remove_if_abandoned(self, name: str, stat: os.stat_result) -> None:
        """Removes a draft whose writer has died, and so no longer holds its lock."""
        if time.time() - stat.st_mtime > _NEW_DRAFT_SECONDS:
            with suppress(OSError), (self._path / name).open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.remove(name)

    def find(self, name: str) -> Path | None:
        """Returns the file's path if it is here, and marks it as just used."""
        path = self._path / name
        try:
            os.utime(path)
        except FileNotFoundError:
            self.budget.forget(name)
            return None
        self.budget.touch(name)
        return path

    def among(self, names: Iterable[str]) -> set[str]:
        """Returns the names that are here, without marking them as used."""
        return {name for name in names if (self._path / name).exists()}

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Creates an empty hidden file, and removes it after the block unless it was published."""
        self._rescan()
        descriptor, name = tempfile.mkstemp(prefix=_DRAFT, dir=self._path)
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield Path(name)
        finally:
            self.remove(Path(name).name)
            os.close(descriptor)

    @contextmanager
    def room_for(self, draft: Path, size: int) -> Iterator[bool]:
        """Counts the draft at its final size while it is written. False if that cannot fit."""
        with self.budget.pin(draft.name):
            yield self.budget.admit(draft.name, size)

    def publish(self, draft: Path, name: str) -> bool:
        """Gives a finished draft its name, if the budget has room for it."""
        self.budget.forget(draft.name)
        admitted = self.budget.admit(name, draft.stat().st_size)
        if admitted:
            draft.replace(self._path / name)
        return admitted

    def remove(self, name: str) -> None:
        self.budget.forget(name)
        with suppress(FileNotFoundError):
            (self._path / name).unlink()

    def next_victim_last_use(self, size: int) -> int | None:
        """When the first file that one of this size would evict was last used, if there is one."""
        self._rescan()
        while name := self.budget.next_victim(size):
            try:
                return (self._path / name).stat().st_mtime_ns
            except FileNotFoundError:
                self.budget.forget(name)
        return None

    def _evict(self, name: str) -> None:
        with suppress(FileNotFoundError):
            if self._on_evict:
                self._on_evict(name, (self._path / name).stat().st_mtime_ns)
        self.remove(name)
