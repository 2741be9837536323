"""Detects that a file has changed, without reading it."""

from pathlib import Path
from typing import NamedTuple


class Signature(NamedTuple):
    """The parts of a file's `stat` that change when it is rewritten or replaced."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "Signature":
        stat = path.stat()
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
