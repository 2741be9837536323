"""Failures that a user can act on. Their messages are shown as they are."""


class UserFacingError(Exception):
    """The base of every error whose message is written for the user."""


class InvalidRequest(UserFacingError):
    """The request, or a file that it names, cannot be used as it is."""


class OverLimit(UserFacingError):
    """The request needs more than a limit allows."""


class CannotStart(UserFacingError):
    """A setting, the model or the host keeps a decoder or the server from starting."""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, whose message may run to pages."""
    return str(error).strip().partition("\n")[0]
