"""One media file, and the means to notice that it has changed since it was hashed."""

import hashlib
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from blake3 import blake3

from telecine_media.signature import Signature
from telecine_server.errors import Changed, NotFound, UserFacingError

T = TypeVar("T")


@dataclass(frozen=True)
class MediaFile:
    id: str
    path: Path
    signature: Signature | None = None  # Uploads have none: only the server writes them.

    def is_unchanged(self) -> bool:
        try:
            return self.signature is None or self.signature == Signature.of(self.path)
        except OSError:
            return False

    async def if_unchanged(self, reading: Awaitable[T]) -> T:
        """The reading's result, which may be kept under the file's id."""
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
            raise Changed(f"{self.path.name} changed while it was being read")


def hash_file(path: Path) -> str:
    # Not by mmap: a file truncated meanwhile would kill the process with SIGBUS.
    with path.open("rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
