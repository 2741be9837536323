"""Runs a piece of work once for all who want it at the same time."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


@dataclass
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    holders: int = 0


class Seat(NamedTuple, Generic[T]):
    result: asyncio.Future[T]
    started_it: bool


class SingleFlight(Generic[T]):
    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[T]] = {}

    @asynccontextmanager
    async def join(self, key: Hashable, work: Work[T]) -> AsyncIterator[Seat[T]]:
        """Share the result while anyone is inside. The last to leave cancels unfinished work."""
        started_it = key not in self._flights
        if started_it:
            self._flights[key] = _Flight(asyncio.create_task(work()))
        flight = self._flights[key]
        flight.holders += 1
        result = asyncio.shield(flight.task)
        try:
            yield Seat(result, started_it)
        finally:
            if not result.cancel() and not result.cancelled():
                result.exception()  # A holder may leave without looking; asyncio would log that.
            flight.holders -= 1
            if not flight.holders:
                del self._flights[key]
                flight.task.cancel()


class Memo(Generic[T]):
    """A single flight that also keeps its most recently used results."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._results: OrderedDict[Hashable, T] = OrderedDict()
        self._flights = SingleFlight[T]()

    async def get(self, key: Hashable, work: Work[T]) -> T:
        if key not in self._results:
            async with self._flights.join(key, work) as seat:
                self._results[key] = await seat.result
        return self.put(key, self._results[key])

    def put(self, key: Hashable, result: T) -> T:
        self._results[key] = result
        self._results.move_to_end(key)
        if len(self._results) > self._capacity:
            self._results.popitem(last=False)
        return result

    def peek(self, key: Hashable) -> T | None:
        return self._results.get(key)

    def forget(self, key: Hashable) -> None:
        self._results.pop(key, None)
