"""Decides which replica gets which video. This module does no I/O."""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from blake3 import blake3

_PRIME = 2**61 - 1


def home(key: str, replicas: Iterable[str]) -> str:
    """Returns the replica that a key belongs to.

    This is rendezvous hashing: when a replica leaves or joins, only its own keys move.
    """
    key_hash = _hash(key)
    return max(replicas, key=lambda replica: key_hash * _hash(replica) % _PRIME)


@lru_cache(4096)
def _hash(text: str) -> int:
    return int.from_bytes(blake3(text.encode(errors="replace")).digest(8))


@dataclass(eq=False)
class Job[T]:
    """A piece of work that runs on one replica, such as all the questions on a video."""

    payload: T
    key: str
    holders: Collection[str] = ()
    """The replicas that already have its file, and so perhaps its visual tokens."""
    failures: int = 0
    """How many times it has lost its replica."""


class AffinityScheduler[T]:
    """Assigns a known number of jobs to replicas, at most `at_once` to each.

    A job queues at its home among the replicas that hold its file, or among all if none does.
    With `work_stealing`, a replica whose queue is empty takes jobs from the longest one.
    """

    def __init__(self, total: int, at_once: int, work_stealing: bool = True) -> None:
        self.unfinished = total
        self._not_yet_added = total
        self._at_once = at_once
        self._work_stealing = work_stealing
        self._queues: dict[str, deque[Job[T]]] = {}
        self._unassigned: list[Job[T]] = []
        self._running = Counter[str]()

    def add(self, job: Job[T]) -> None:
        self._not_yet_added -= 1
        self._unassigned.append(job)

    def finish(self, replica: str) -> None:
        self._running[replica] -= 1
        self.unfinished -= 1

    def requeue(self, replica: str, job: Job[T]) -> None:
        self._running[replica] -= 1
        self._unassigned.append(job)

    def schedule(self, live: Collection[str]) -> Iterator[tuple[str, Job[T]]]:
        """Yields the jobs to start now, each with its replica. At least one must be live."""
        self._assign(live)
        # No replica starts more than its share of what is left, or the others could not help.
        limit = min(self._at_once, math.ceil(self.unfinished / len(live)))
        for replica, queue in self._queues.items():
            while queue and self._running[replica] < limit:
                self._running[replica] += 1
                yield replica, queue.popleft()

        # Until every job has been added, an empty queue may be about to get one of its own.
        if not self._work_stealing or self._not_yet_added:
            return
        backlogs = [queue for queue in self._queues.values() if queue]
        if not backlogs:
            return
        for replica in self._queues:
            while self._running[replica] < limit and (job := self._steal(replica, backlogs)):
                self._running[replica] += 1
                yield replica, job

    def _assign(self, live: Collection[str]) -> None:
        """Queues the unassigned jobs. If the live replicas have changed, it queues all anew."""
        if self._queues.keys() != set(live):
            for queue in self._queues.values():
                self._unassigned.extend(queue)
            self._queues = {replica: deque() for replica in live}
        for job in self._unassigned:
            self._queues[home(job.key, self._live_holders(job) or live)].append(job)
        self._unassigned.clear()

    def _steal(self, thief: str, backlogs: list[deque[Job[T]]]) -> Job[T] | None:
        for queue in sorted(backlogs, key=len, reverse=True):
            # A short wait for a cache hit is quicker than another upload, decode and encode.
            is_long = len(queue) > self._at_once
            for job in queue:
                if is_long or thief in job.holders or not self._live_holders(job):
                    queue.remove(job)
                    return job
        return None

    def _live_holders(self, job: Job[T]) -> list[str]:
        return [replica for replica in job.holders if replica in self._queues]
