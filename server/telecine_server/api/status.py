"""Gives every call a gRPC status, and counts and logs it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
from grpc import StatusCode

from telecine_media.errors import shortage_behind
from telecine_media.turns import CALLER
from telecine_proto import REQUEST_ID_TRAILER
from telecine_server import errors, metrics
from telecine_server.api.failure_log import log_failure
from telecine_server.errors import UserFacingError

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_UNEXPECTED = "the server failed on this request; its log has the details"
_STATUS_CODES = {
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    errors.NotFound: StatusCode.NOT_FOUND,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.OverLimit: StatusCode.RESOURCE_EXHAUSTED,
    errors.FileChanged: StatusCode.ABORTED,
    errors.TimedOut: StatusCode.DEADLINE_EXCEEDED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
}


class Failure(Exception):
    """What a client is told of its failed request."""

    def __init__(self, status: StatusCode, cause: str, request_id: str) -> None:
        super().__init__(cause)
        self.status, self.cause, self.request_id = status, cause, request_id


def _status_code(error: Exception) -> StatusCode:
    for kind, code in _STATUS_CODES.items():
        if isinstance(error, kind):
            return code
    return StatusCode.INTERNAL


@contextmanager
def tracked(method: str) -> Iterator[None]:
    """Counts and logs a request by its status, and raises any error as a Failure."""
    status, started = StatusCode.OK, time.monotonic()
    try:
        yield
    except (asyncio.CancelledError, GeneratorExit):
        status = StatusCode.CANCELLED
        raise
    except Exception as raised:
        error = shortage_behind(raised) or raised
        status = _status_code(error)
        request_id = log_failure(method, status.name, error)
        cause = str(error) if isinstance(error, UserFacingError) else _UNEXPECTED
        raise Failure(status, cause, request_id) from raised
    finally:
        metrics.REQUESTS.labels(method, status.name).inc()
        seconds = time.monotonic() - started
        log.debug("%s from %s: %s in %.3f s", method, CALLER.get(), status.name, seconds)


@asynccontextmanager
async def call(method: str, context: Context) -> AsyncIterator[None]:
    """Ends the call with the status of whatever fails in the block."""
    CALLER.set(context.peer())
    try:
        with tracked(method):
            yield
    except Failure as failed:
        trailers = ((REQUEST_ID_TRAILER, failed.request_id),)
        await context.abort(failed.status, failed.cause, trailers)


async def send(context: Context, response: object) -> None:
    """Writes a response. A failed write means that the client has gone, so it cancels the call."""
    try:
        await context.write(response)
    except grpc.aio.BaseError as error:
        raise asyncio.CancelledError from error
