"""Gives every call a gRPC status, and counts it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from telecine_server import metrics
from telecine_server.errors import UserFacingError
from telecine_server.scheduler import CALLER

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]


@contextmanager
def counted(method: str) -> Iterator[None]:
    """Lets out only cancellation and UserFacingError. Any other error is logged, and not shown."""
    status = "OK"
    try:
        yield
    except (asyncio.CancelledError, GeneratorExit):
        status = "CANCELLED"
        raise
    except UserFacingError as error:
        status = error.code
        raise
    except Exception as error:
        status = UserFacingError.code
        log.exception("%s failed", method)
        raise UserFacingError(
            "the server failed on this request; its log has the details"
        ) from error
    finally:
        metrics.REQUESTS.labels(method, status).inc()


@asynccontextmanager
async def call(method: str, context: Context) -> AsyncIterator[None]:
    """Ends the call with the status of whatever fails inside."""
    CALLER.set(context.peer())
    try:
        with counted(method):
            yield
    except UserFacingError as error:
        await context.abort(grpc.StatusCode[error.code], str(error))


async def send(context: Context, response: object) -> None:
    """A write fails only if the client has gone, which gRPC may notice later than we do."""
    try:
        await context.write(response)
    except grpc.aio.BaseError as error:
        raise asyncio.CancelledError from error
