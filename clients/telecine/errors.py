"""Failures that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager


class TelecineError(Exception):
    """The base of telecine's errors. The message names the cause."""


class RequestError(TelecineError):
    """A request failed. `code` is the name of its gRPC status, such as "NOT_FOUND"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message

    @property
    def ends_run(self) -> bool:
        """Whether the cause is the server or the token, so that other requests would fail too."""
        return self.code in ("UNAVAILABLE", "UNAUTHENTICATED")


class NotSentError(RequestError):
    """The request was never sent, so it cannot be what took the server down."""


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
