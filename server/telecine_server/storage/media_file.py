"""One media file, and the means to notice that it has changed since it was hashed."""

import hashlib
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from telecine_media.signature import Signature
from telecine_server.errors import FileChanged, NotFound, UserFacingError


@dataclass(frozen=True)
class MediaFile:
    """A file on this host, with the hash of its bytes as its id."""

    id: str
    path: Path
    signature: Signature | None = None  # Uploads have none: only the server writes them.

    def is_unchanged(self) -> bool:
        try:
            return self.signature is None or self.signature == Signature.of(self.path)
        except OSError:
            return False

    async def if_unchanged[T](self, reading: Awaitable[T]) -> T:
        """Awaits a read of the file, and returns its result only if the file still has its id."""
        try:
            result = await reading
        except UserFacingError:
            self._check()
            if not self.path.exists():  # Another server, or `telecine cache clear`, removed it.
                raise NotFound(f"the upload {self.id} has been removed: send it again") from None
            raise
        self._check()
        return result

    def _check(self) -> None:
        if not self.is_unchanged():
            raise FileChanged(f"{self.path.name} changed while it was being read")


def hash_file(path: Path) -> str:
    # Not by mmap: a file truncated meanwhile would kill the process with SIGBUS.
    with path.open("rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
