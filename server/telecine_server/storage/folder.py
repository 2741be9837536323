"""A private folder of whole files, kept within a byte budget across restarts and servers."""

import errno
import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from telecine_server.storage.budget import Budget

log = logging.getLogger(__name__)

_DRAFT = ".draft-"
# A hidden file this new is kept even if it is unlocked: a library's temporary file takes no lock.
_NEW_DRAFT_SECONDS = 10
_RESCAN_SHARE_OF_TIME = 0.02
# Together, drafts may run this far over the budget before they evict anything.
_DRAFT_ALLOWANCE_BYTES = 10**9
_NEARLY_FULL_BYTES = 2**28
_CANNOT_WRITE = errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT


def private_folder(path: Path) -> OSError | None:
    """Makes a folder for this user alone. Returns the error of a read-only or full disk."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.chmod(0o700)
    except OSError as error:
        # Another user's folder may be read, but that user could replace what is written there.
        is_open_to_others = error.errno == errno.EPERM and os.access(path, os.W_OK)
        if is_open_to_others or error.errno not in _CANNOT_WRITE:
            raise
        return error
    return None


def listing(path: Path) -> list[tuple[str, os.stat_result]]:
    """Lists the files, least recently used first. Another server may be removing some meanwhile."""
    found = []
    with suppress(FileNotFoundError, PermissionError), os.scandir(path) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                found.append((entry.name, entry.stat()))
    return sorted(found, key=lambda file: file[1].st_mtime_ns)


class Folder:
    """An LRU store of files that several servers may share.

    A file is written as a hidden draft and published by renaming it, so readers see only whole
    files. A file's modification time records its last use. On a read-only or full disk, only
    writing a draft fails.
    """

    def __init__(
        self, path: Path, limit: int, on_evict: Callable[[str, int], None] | None = None
    ) -> None:
        """`on_evict` gets each evicted file's name and when it was last used, in nanoseconds."""
        self._path = path
        self._on_evict = on_evict
        self.budget = Budget(limit, self._evict)
        self._draft_sizes: dict[Path, int] = {}
        self._next_rescan = 0.0
        self._has_warned = False
        if error := private_folder(path):
            self.warn_cannot_write(error)
        self._rescan()

    def warn_cannot_write(self, error: Exception) -> None:
        """Warns once, and again only if a file has been published since."""
        if not self._has_warned:
            reason = getattr(error, "strerror", None) or error
            log.warning("nothing new is being stored in %s: %s", self._path, reason)
        self._has_warned = True

    def _rescan(self) -> None:
        """Counts what other servers have written and removed, unless that was done just now."""
        started = time.monotonic()
        # A server run with this folder turned off leaves it as it is.
        if started < self._next_rescan or not self.budget.limit:
            return
        try:
            files = dict(listing(self._path))
        except OSError:
            return  # The counts stand until the folder can be listed again.
        for name in self.budget.keys() - files.keys():
            self.budget.forget(name)
        for name, stat in files.items():
            if name.startswith("."):
                self._remove_if_abandoned(name, stat)
            elif name not in self.budget.keys():  # noqa: SIM118
                self._count(name, stat.st_size)
        self._next_rescan = started + (time.monotonic() - started) / _RESCAN_SHARE_OF_TIME

    def _count(self, name: str, size: int) -> None:
        """Counts a file that is already here, or evicts it if it is larger than the budget."""
        if size <= self.budget.limit:
            self.budget.admit(name, size)
        elif not self.budget.is_pinned(name):
            self._evict(name)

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
        except OSError:
            if not self.among([name]):
                return None
        self.budget.touch(name)
        return path

    def among(self, names: Iterable[str]) -> set[str]:
        """Returns the names that can be found here, without marking them as used."""
        return {name for name in names if os.access(self._path / name, os.F_OK)}

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Creates an empty hidden file, and removes it after the block unless it was published."""
        if error := private_folder(self._path):  # It may have been removed, or become read-only.
            raise error
        self._rescan()
        descriptor, name = tempfile.mkstemp(prefix=_DRAFT, dir=self._path)
        draft = Path(name)
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield draft
        finally:
            self._stop_counting(draft)
            self.remove(draft.name)
            os.close(descriptor)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Creates an empty file for the block, which this user's other processes can open too.

        It is in the system's temporary folder if this one is read-only or nearly full.
        """
        with ExitStack() as stack:
            path = None
            with suppress(OSError):
                if shutil.disk_usage(self._path).free > _NEARLY_FULL_BYTES:
                    path = stack.enter_context(self.draft())
            if not path:
                # It has no name, so a killed server leaves nothing behind.
                file = stack.enter_context(tempfile.TemporaryFile())
                path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            yield path

    def make_room(self, draft: Path, size: int) -> bool:
        """Counts a growing draft at the size that it will have next. False if that cannot fit."""
        sizes = self._draft_sizes | {draft: size}
        fits = self._reserve(sum(sizes.values()))
        if fits:
            self._draft_sizes = sizes
        return fits

    def _stop_counting(self, draft: Path) -> None:
        if self._draft_sizes.pop(draft, 0):
            self._reserve(sum(self._draft_sizes.values()))

    def _reserve(self, draft_bytes: int) -> bool:
        allowance = min(_DRAFT_ALLOWANCE_BYTES, self.budget.limit)
        return self.budget.reserve(max(draft_bytes - allowance, 0))

    def publish(self, draft: Path, name: str) -> bool:
        """Gives a finished draft its name, in place of any file, if the budget has room for it."""
        self._stop_counting(draft)
        self.budget.forget(name)
        size = draft.stat().st_size
        if not self.budget.has_room(size):
            return False
        draft.replace(self._path / name)  # First, so that a failure evicts nothing.
        self._has_warned = False
        return self.budget.admit(name, size)

    def remove(self, name: str) -> None:
        """Removes the file if the disk allows it. If not, the next rescan counts it again."""
        self.budget.forget(name)
        with suppress(OSError):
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
        path = self._path / name
        with suppress(OSError):
            last_use_ns = path.stat().st_mtime_ns
            path.unlink()
            if self._on_evict:
                self._on_evict(name, last_use_ns)
