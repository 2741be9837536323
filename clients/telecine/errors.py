"""Failures that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager


class TelecineError(Exception):
    """The base of telecine's errors. The message names the cause."""


class RequestError(TelecineError):
    """A request failed. `code` is the name of its gRPC status, such as "NOT_FOUND".

    `request_id` names its line in the server's log. It is empty if the server did not fail it.
    """

    def __init__(self, code: str, message: str, request_id: str = "") -> None:
        super().__init__(code, message, request_id)
        self.code, self.message, self.request_id = code, message, request_id

    def __str__(self) -> str:
        return f"{self.message} (request {self.request_id})" if self.request_id else self.message

    @property
    def ends_run(self) -> bool:
        """Whether the cause is the server or the token, so that other requests would fail too."""
        return self.code in ("UNAVAILABLE", "UNAUTHENTICATED")


class NotSentError(RequestError):
    """The request was never sent, so it cannot be what took the server down."""


class CleartextError(RequestError):
    """A server on another host has no TLS, and the user has not allowed that."""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, whose message may run to pages."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def first_error() -> Iterator[None]:
    """Raises only the first of the errors that a task group gathers, which is all a user needs."""
    try:
        yield
    except* (TelecineError, OSError) as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None
