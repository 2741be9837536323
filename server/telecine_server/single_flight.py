"""Runs a piece of work once for all who want it at the same time."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

type Work[T] = Callable[[], Coroutine[Any, Any, T]]


@dataclass
class _SharedTask[T]:
    task: asyncio.Task[T]
    holders: int = 0


class Flight[T](NamedTuple):
    """One caller's handle on shared work."""

    result: asyncio.Future[T]
    is_leader: bool  # Whether this caller started the work.


class SingleFlight[T]:
    """Shares one task among the concurrent callers that give the same key."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, _SharedTask[T]] = {}

    @asynccontextmanager
    async def join(self, key: Hashable, work: Work[T]) -> AsyncIterator[Flight[T]]:
        """Shares the result while any caller is in the block. The last one out cancels the work."""
        is_leader = key not in self._tasks
        if is_leader:
            self._tasks[key] = _SharedTask(asyncio.create_task(work()))
        shared = self._tasks[key]
        shared.holders += 1
        result = asyncio.shield(shared.task)
        try:
            yield Flight(result, is_leader)
        finally:
            result.cancel()
            if not result.cancelled():
                result.exception()  # asyncio would log an error that no caller has read.
            shared.holders -= 1
            if not shared.holders:
                del self._tasks[key]
                shared.task.cancel()


class Memo[T]:
    """A single flight that also keeps its most recently used results."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._results: OrderedDict[Hashable, T] = OrderedDict()
        self._flights = SingleFlight[T]()

    async def get(self, key: Hashable, work: Work[T]) -> T:
        if key not in self._results:
            async with self._flights.join(key, work) as flight:
                self._results[key] = await flight.result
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
