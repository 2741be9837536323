"""Lets a worker's long loops show that they are moving, so that only a stalled one is killed."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_EVERY_SECONDS = 0.5

listeners: list[Callable[[], None]] = []


def beating(items: Iterable[T]) -> Iterator[T]:
    due = time.monotonic() + _EVERY_SECONDS
    for item in items:
        if (now := time.monotonic()) > due:
            due = now + _EVERY_SECONDS
            for listener in listeners:
                listener()
        yield item
