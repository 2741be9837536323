"""Tells the failure of one question, which is recorded, from one that ends more than that."""

import asyncio
import logging

from telecine.errors import RequestError, TelecineError, first_line
from telecine.evals.store import RunStopped

log = logging.getLogger(__name__)

CANCELLED = "it was cancelled before it was answered"


def cause_of(error: Exception | asyncio.CancelledError) -> str:
    """Words an error that fails only the work that raised it. Any other is raised again."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        if task and task.cancelling():
            raise error
        # Something that it awaited was cancelled, which a task group would pass over in silence.
        return CANCELLED
    if isinstance(error, RunStopped) or (isinstance(error, RequestError) and error.ends_run):
        raise error
    if isinstance(error, RequestError):
        return error.message or error.code
    if isinstance(error, TelecineError):
        return str(error)
    log.debug("an unexpected error", exc_info=error)
    return f"{type(error).__name__}: {first_line(error)}"
