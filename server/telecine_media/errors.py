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
        remedy = "try again, or raise its ulimit -n" if number == errno.EMFILE else "try again"
        return OutOfResources(f"the host is short of resources ({os.strerror(number)}): {remedy}")
    cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return shortage_behind(cause) if cause else None


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, whose message may run to pages."""
    return str(error).strip().partition("\n")[0]
