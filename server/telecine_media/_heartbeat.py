"""Lets a worker's long loops report their progress, so that only a stalled one is killed."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

_EVERY_SECONDS = 0.1

_listener = ContextVar[Callable[[], None]]("listener", default=lambda: None)


def set_listener(listener: Callable[[], None]) -> None:
    """Sets the function that this thread's loops call about ten times a second.

    It may raise, to end the job.
    """
    _listener.set(listener)


def with_heartbeat[T](items: Iterable[T]) -> Iterator[T]:
    """Yields the items, and calls the listener between them when a beat is due."""
    due = time.monotonic() + _EVERY_SECONDS
    for item in items:
        now = time.monotonic()
        if now > due:
            due = now + _EVERY_SECONDS
            _listener.get()()
        yield item
