"""Failures that a user can act on. Their messages are shown as they are."""

import errno
import os

_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM


class UserFacingError(Exception):
    """The base of every error whose message is written for the user."""


class InvalidRequest(UserFacingError):
    """The request, or a file that it names, cannot be used as it is."""


class OverLimit(UserFacingError):
    """The request needs more than a limit allows."""


class OutOfResources(OverLimit):
    """The host is short of memory, processes or file descriptors. The file may well be good."""


class CannotStart(UserFacingError):
    """A setting, the model or the host keeps a decoder or the server from starting."""


def shortage_behind(error: BaseException) -> OutOfResources | None:
    """Returns the error to report instead, if a shortage on the host caused this one."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if number in _SHORTAGES:
        return OutOfResources(f"the file cannot be read now ({os.strerror(number)}): try again")
    return shortage_behind(error.__cause__) if error.__cause__ else None


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, whose message may run to pages."""
    return str(error).strip().partition("\n")[0]
