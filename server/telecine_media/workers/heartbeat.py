"""Lets a worker's long loops show that they are moving, so that only a stalled one is killed."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_EVERY_SECONDS = 0.5

_listener = ContextVar[Callable[[], None]]("listener", default=lambda: None)


def listen(listener: Callable[[], None]) -> None:
    """Have this thread's loops call the listener now and then."""
    _listener.set(listener)


def beating(items: Iterable[T]) -> Iterator[T]:
    due = time.monotonic() + _EVERY_SECONDS
    for item in items:
        if (now := time.monotonic()) > due:
            due = now + _EVERY_SECONDS
            _listener.get()()
        yield item
