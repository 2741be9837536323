"""Which replica takes which video next."""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from telecine._transport.replicas import home

T = TypeVar("T")


@dataclass(eq=False)
class Job(Generic[T]):
    work: T
    key: str
    holders: Collection[str] = ()  # The replicas that have its file, and so perhaps its tokens.
    losses: int = 0


class Backlog(Generic[T]):
    """A job waits at its home: among the replicas that hold its file, or else among all."""

    def __init__(self, total: int, at_once: int, rebalances: bool = True) -> None:
        self.unfinished = self._unseen = total
        self._at_once, self._rebalances = at_once, rebalances
        self._queues: dict[str, deque[Job[T]]] = {}
        self._homeless: list[Job[T]] = []
        self._running = Counter[str]()

    def add(self, job: Job[T]) -> None:
        self._unseen -= 1
        self._homeless.append(job)

    def finish(self, name: str) -> None:
        self._running[name] -= 1
        self.unfinished -= 1

    def put_back(self, name: str, job: Job[T]) -> None:
        self._running[name] -= 1
        self._homeless.append(job)

    def starts(self, live: Collection[str]) -> Iterator[tuple[str, Job[T]]]:
        """The jobs to start now, each with its replica. At least one must be live."""
        self._house(live)
        # No replica starts more than its share of what is left, or the others could not help.
        limit = min(self._at_once, math.ceil(self.unfinished / len(live)))
        for name, queue in self._queues.items():
            while queue and self._running[name] < limit:
                self._running[name] += 1
                yield name, queue.popleft()
        # Until every job has been seen, an empty queue may be about to get its own.
        if self._rebalances and not self._unseen:
            behind = [queue for queue in self._queues.values() if queue]
            for name in self._queues if behind else ():
                while self._running[name] < limit and (job := self._take_for(name, behind)):
                    self._running[name] += 1
                    yield name, job

    def _house(self, live: Collection[str]) -> None:
        if self._queues.keys() != set(live):
            self._homeless += (job for queue in self._queues.values() for job in queue)
            self._queues = {name: deque() for name in live}
        for job in self._homeless:
            holders = [name for name in job.holders if name in self._queues]
            self._queues[home(job.key, holders or live)].append(job)
        self._homeless.clear()

    def _take_for(self, name: str, queues: list[deque[Job[T]]]) -> Job[T] | None:
        for queue in sorted(queues, key=len, reverse=True):
            for job in queue:
                held_elsewhere = name not in job.holders and self._queues.keys() & job.holders
                # A short wait for a cache hit is quicker than another upload, decode and encode.
                if not held_elsewhere or len(queue) > self._at_once:
                    queue.remove(job)
                    return job
        return None
