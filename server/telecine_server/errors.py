"""The server's errors: those that it shares with decoding, and its own.

Each API gives them its own status codes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from telecine_media.errors import (
    CannotStart,
    InvalidRequest,
    OverLimit,
    UserFacingError,
    first_line,
)

__all__ = [
    "CannotStart",
    "FileChanged",
    "Forbidden",
    "InvalidRequest",
    "NotFound",
    "OverLimit",
    "TimedOut",
    "Unauthenticated",
    "Unavailable",
    "UserFacingError",
    "first_line",
    "naming_media",
]


class Unauthenticated(UserFacingError):
    """The caller lacks the token or, on a server with none, is another user."""


class NotFound(UserFacingError):
    """The server does not have the file that a request names."""


class Forbidden(UserFacingError):
    """A path is outside the server's media roots."""


class FileChanged(UserFacingError):
    """A file changed while the server was reading it."""


class TimedOut(UserFacingError):
    """The client stopped sending."""


class Unavailable(UserFacingError):
    """The engine has stopped."""


@contextmanager
def naming_media(position: int, count: int) -> Iterator[None]:
    """Adds to an error which image or video it is about, when a request has several."""
    try:
        yield
    except UserFacingError as error:
        if count == 1:
            raise
        raise type(error)(f"image or video {position + 1} of {count}: {error}") from error
