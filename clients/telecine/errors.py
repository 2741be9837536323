"""Failures that a user can act on."""


class TelecineError(Exception):
    """Its message names the cause."""


class RequestError(TelecineError):
    """A request failed. `code` is the name of its gRPC status, such as "NOT_FOUND"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message

    @property
    def ends_run(self) -> bool:
        """Whether it is no one request's fault, so that the others would fail too."""
        return self.code in ("UNAVAILABLE", "UNAUTHENTICATED")


class Unreached(RequestError):
    """The request was never sent, so it cannot be what took the server down."""


def first_line(error: BaseException) -> str:
    """Of a library's error, whose message may run to pages."""
    return str(error).strip().partition("\n")[0]
