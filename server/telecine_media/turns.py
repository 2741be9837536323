"""The order of waiting work: callers take turns, and each caller's oldest request goes first."""

from bisect import insort
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import chain, zip_longest
from typing import NamedTuple, Protocol

# The client connection that the running task works for. Each API sets it.
CALLER = ContextVar("caller", default="")
# The number of the task's request, in order of arrival.
ARRIVAL = ContextVar("arrival", default=0)


class Turn(NamedTuple):
    """Whose a piece of work is."""

    caller: str
    arrival: int

    @classmethod
    def current(cls) -> "Turn":
        return cls(CALLER.get(), ARRIVAL.get())


class _Work(Protocol):
    @property
    def turn(self) -> Turn: ...


class FairQueue[T: _Work]:
    """Waiting work, which iterates in the order in which it should start."""

    def __init__(self) -> None:
        self._queues: dict[str, list[T]] = {}  # The caller that has waited longest is first.
        self._last_served: str | None = None

    def __iter__(self) -> Iterator[T]:
        rounds = zip_longest(*self._in_turn())
        return (work for work in chain.from_iterable(rounds) if work is not None)

    def heads(self) -> list[T]:
        """Returns each caller's next piece of work."""
        return [queue[0] for queue in self._in_turn()]

    def _in_turn(self) -> list[list[T]]:
        # The caller that was just served also goes after any that has arrived since.
        callers = sorted(self._queues, key=lambda caller: caller == self._last_served)
        return [self._queues[caller] for caller in callers]

    def add(self, work: T) -> None:
        queue = self._queues.setdefault(work.turn.caller, [])
        insort(queue, work, key=lambda each: each.turn.arrival)

    def remove(self, work: T) -> None:
        queue = self._queues[work.turn.caller]
        queue.remove(work)
        if not queue:
            del self._queues[work.turn.caller]

    def take(self, work: T) -> None:
        """Removes work that is starting, and gives its caller the last turn."""
        self.remove(work)
        for caller in self._last_served, work.turn.caller:
            if caller is not None and caller in self._queues:
                self._queues[caller] = self._queues.pop(caller)
        self._last_served = work.turn.caller
