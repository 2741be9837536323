"""A private folder of whole files, kept within a byte budget across restarts."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from telecine_server.storage.budget import Budget

_DRAFT = ".draft-"
_ABANDONED_SECONDS = 24 * 3600


class Folder:
    def __init__(
        self, path: Path, limit: int, on_evict: Callable[[str, int], None] | None = None
    ) -> None:
        """`on_evict` gets each evicted file's name and when it was last used, in nanoseconds."""
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path = path
        self._on_evict = on_evict
        self.budget = Budget(limit, self._evict)
        if limit:  # A server run with this folder turned off leaves it as it is.
            self._count_existing()

    def _count_existing(self) -> None:
        files = [(entry.stat(), entry.name) for entry in os.scandir(self._path)]
        for stat, name in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if not name.startswith(_DRAFT):
                self.budget.admit(name, stat.st_size)
            elif time.time() - stat.st_mtime > _ABANDONED_SECONDS:
                self.remove(name)

    def find(self, name: str) -> Path | None:
        """The file, which now counts as just used."""
        path = self._path / name
        try:
            os.utime(path)
        except FileNotFoundError:
            self.budget.forget(name)
            return None
        self.budget.touch(name)
        return path

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty file that no reader sees, removed on leaving unless it was published."""
        descriptor, name = tempfile.mkstemp(prefix=_DRAFT, dir=self._path)
        os.close(descriptor)
        try:
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)

    def publish(self, draft: Path, name: str) -> bool:
        """Give a finished draft its name, if the budget has room for it."""
        admitted = self.budget.admit(name, draft.stat().st_size)
        if admitted:
            draft.replace(self._path / name)
        return admitted

    def remove(self, name: str) -> None:
        self.budget.forget(name)
        with suppress(FileNotFoundError):
            (self._path / name).unlink()

    def first_to_go(self, size: int) -> int | None:
        """The last use of the first file that one of this size would push out, if any."""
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
