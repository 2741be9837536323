"""Gives every call a gRPC status, and counts it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
from grpc import StatusCode

from telecine_server import errors, metrics
from telecine_server.errors import UserFacingError
from telecine_server.scheduler import CALLER

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_STATUS_CODES = {
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    errors.NotFound: StatusCode.NOT_FOUND,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.OverLimit: StatusCode.RESOURCE_EXHAUSTED,
    errors.FileChanged: StatusCode.ABORTED,
    errors.TimedOut: StatusCode.DEADLINE_EXCEEDED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
}


def status_code(error: UserFacingError) -> StatusCode:
    for kind, code in _STATUS_CODES.items():
        if isinstance(error, kind):
            return code
    return StatusCode.INTERNAL


@contextmanager
def counted(method: str) -> Iterator[None]:
    """Counts a call by its status. An error not written for users is logged and replaced."""
    status = StatusCode.OK
    try:
        yield
    except (asyncio.CancelledError, GeneratorExit):
        status = StatusCode.CANCELLED
        raise
    except UserFacingError as error:
        status = status_code(error)
        raise
    except Exception as error:
        status = StatusCode.INTERNAL
        log.exception("%s failed", method)
        raise UserFacingError(
            "the server failed on this request; its log has the details"
        ) from error
    finally:
        metrics.REQUESTS.labels(method, status.name).inc()


@asynccontextmanager
async def call(method: str, context: Context) -> AsyncIterator[None]:
    """Ends the call with the status of whatever fails in the block."""
    CALLER.set(context.peer())
    try:
        with counted(method):
            yield
    except UserFacingError as error:
        await context.abort(status_code(error), str(error))


async def send(context: Context, response: object) -> None:
    """Writes a response. A failed write means that the client has gone, so it cancels the call."""
    try:
        await context.write(response)
    except grpc.aio.BaseError as error:
        raise asyncio.CancelledError from error
