"""The server's errors: those that it shares with decoding, and its own."""

from telecine_media.errors import (
    CannotStart,
    InvalidRequest,
    OverLimit,
    UserFacingError,
    first_line,
)

__all__ = [
    "CannotStart",
    "Changed",
    "Forbidden",
    "InvalidRequest",
    "NotFound",
    "OverLimit",
    "TimedOut",
    "Unavailable",
    "UserFacingError",
    "first_line",
]


class NotFound(UserFacingError):
    code = "NOT_FOUND"


class Forbidden(UserFacingError):
    code = "PERMISSION_DENIED"


class Changed(UserFacingError):
    code = "ABORTED"


class TimedOut(UserFacingError):
    code = "DEADLINE_EXCEEDED"


class Unavailable(UserFacingError):
    code = "UNAVAILABLE"
