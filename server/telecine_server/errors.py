"""Failures that a user can act on. Their messages are shown as they are."""


class ServerError(Exception):
    """`code` is the name of the gRPC status that a request fails with."""

    code = "INTERNAL"


class InvalidRequest(ServerError):
    code = "INVALID_ARGUMENT"


class NotFound(ServerError):
    code = "NOT_FOUND"


class Forbidden(ServerError):
    code = "PERMISSION_DENIED"


class OverLimit(ServerError):
    code = "RESOURCE_EXHAUSTED"


class Changed(ServerError):
    code = "ABORTED"


class TimedOut(ServerError):
    code = "DEADLINE_EXCEEDED"


class Unavailable(ServerError):
    code = "UNAVAILABLE"


class CannotStart(ServerError):
    """A setting, the model or the host keeps the server from starting."""


def first_line(error: BaseException) -> str:
    """Of a library's error, whose message may run to pages."""
    return str(error).strip().partition("\n")[0]
