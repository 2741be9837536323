"""Every gate at which a request waits or is refused."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from telecine_media.host import usable_memory
from telecine_media.turns import ARRIVAL, CALLER
from telecine_server import metrics
from telecine_server.config import SchedulerConfig
from telecine_server.errors import OverLimit
from telecine_server.timing import Stopwatch

_SPARE_SHARE = 1 / 8  # Of the running slots and of the host memory, on top of their limits.

type Reservation = AbstractAsyncContextManager[None]


class Demand(NamedTuple):
    """What a request needs of a gate's capacity."""

    key: Hashable
    shared: int  # Counted once for all the requests that have this key.
    own: int = 0

    @classmethod
    def one_slot(cls) -> "Demand":
        return cls(object(), 1)


class Scheduler:
    """The server's gates, in the order in which a request passes them.

    Each reservation lasts until its block ends, and the time to get it counts as waiting.
    """

    def __init__(self, config: SchedulerConfig, kv_cache_capacity: int) -> None:
        self._config = config
        self._accepted = Counter[str]()  # By caller.
        self._arrivals = count(1)
        running, decodes = config.max_running_requests, config.max_concurrent_decodes
        self._running = Gate(running, spare=int(running * _SPARE_SHARE))
        own_bytes = usable_memory() * config.host_memory_share / config.replicas_on_host
        self._host_memory = Gate(round(own_bytes), spare=int(own_bytes * _SPARE_SHARE))
        # Images have their own gate, since a video may hold its slot for minutes.
        self._decodes = {"video": Gate(decodes, spare=decodes), "image": Gate(decodes)}
        self._kv_cache = Gate(kv_cache_capacity)
        self._transcriptions = Gate(config.max_concurrent_transcriptions)
        self._previews = Gate(config.max_concurrent_previews)

    def stream_slots(self) -> asyncio.Semaphore:
        """Returns a new limit on the requests that one stream may have unanswered."""
        return asyncio.Semaphore(self._config.max_requests_per_stream)

    @asynccontextmanager
    async def admit(self, stopwatch: Stopwatch) -> AsyncIterator[None]:
        """Accepts a request unless the queue is full, and waits until it may run."""
        caller, accepted = CALLER.get(), self._accepted.total()
        limit = self._config.max_accepted_requests
        if caller not in self._accepted:
            limit += self._config.spare_requests
        if accepted >= limit:
            raise OverLimit(f"the server already holds {accepted} queries; try again")
        self._accepted[caller] += 1
        ARRIVAL.set(next(self._arrivals))
        try:
            with metrics.IN_FLIGHT.track_inprogress():
                async with stopwatch.waiting_for(self._running.reserve(Demand.one_slot())):
                    yield
        finally:
            self._accepted -= Counter([caller])

    def reserve_host_memory(self, nbytes: Mapping[str, int], stopwatch: Stopwatch) -> Reservation:
        """Reserves room for a request's embeddings, whose sizes are given by cache key."""
        demand = Demand(frozenset(nbytes), sum(nbytes.values()))
        return stopwatch.waiting_for(self._host_memory.reserve(demand))

    def reserve_decode_slot(self, kind: str, stopwatch: Stopwatch) -> Reservation:
        """Reserves a slot for decoding and encoding one image or video that the cache lacks."""
        return stopwatch.waiting_for(self._decodes[kind].reserve(Demand.one_slot()))

    def reserve_kv_cache(self, demand: Demand, stopwatch: Stopwatch) -> Reservation:
        """Reserves room in the engine, so that no video's prefill is evicted while it is in use."""
        return stopwatch.waiting_for(self._kv_cache.reserve(demand))

    # The other calls that decode have one gate each.

    def reserve_transcription_slot(self) -> Reservation:
        return self._transcriptions.reserve(Demand.one_slot())

    def reserve_preview_slot(self) -> Reservation:
        return self._previews.reserve(Demand.one_slot())


@dataclass(eq=False)
class _Waiter:
    demand: Demand
    caller: str = field(default_factory=CALLER.get)
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class Gate:
    """A fair queue for a limited capacity, which admits the requests with one key together.

    Callers take turns, and each caller's keys go in order of arrival. A request whose key is
    already admitted overtakes those that wait, since it costs little now and much later. The head
    of the queue is overtaken at most `max_overtakes` times, so that nothing starves.

    `spare` is more capacity, only for a caller that has nothing admitted, so that its first
    request need not wait for another caller's long ones to end.
    """

    def __init__(self, capacity: int, max_overtakes: int = 256, spare: int = 0) -> None:
        self._capacity, self._max_overtakes, self._spare = capacity, max_overtakes, spare
        self._in_spare: dict[_Waiter, int] = {}  # With the amount that each takes of it.
        self._held = Counter[str]()  # Admitted requests, by caller.
        self._used = 0
        self._overtakes = 0
        self._admitted: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, list[_Waiter]] = {}
        # Each caller's waiting keys, as an ordered set. The first caller's turn is next.
        self._queues: dict[str, dict[Hashable, None]] = {}
        self._caller_of: dict[Hashable, str] = {}

    @asynccontextmanager
    async def reserve(self, demand: Demand) -> AsyncIterator[None]:
        """Waits for room. A demand for more than the whole capacity is admitted alone."""
        waiter, key = _Waiter(demand), demand.key
        if key in self._admitted and self._overtakes < self._max_overtakes:
            if self._waiting:
                self._overtakes += 1
            self._admit(waiter)
        else:
            self._waiting.setdefault(key, []).append(waiter)
            caller = self._caller_of.setdefault(key, waiter.caller)
            self._queues.setdefault(caller, {})[key] = None
            self._admit_waiting()
        try:
            await waiter.admitted.wait()
            yield
        finally:
            self._release(waiter)
            self._admit_waiting()

    def _admit(self, waiter: _Waiter) -> None:
        key, shared, own = waiter.demand
        if key not in self._admitted:
            self._used += shared
        self._used += own
        self._admitted[key] += 1
        self._held[waiter.caller] += 1
        waiter.admitted.set()

    def _release(self, waiter: _Waiter) -> None:
        key, shared, own = waiter.demand
        if not waiter.admitted.is_set():
            self._withdraw(waiter)
            return
        self._held[waiter.caller] -= 1
        if not self._held[waiter.caller]:
            del self._held[waiter.caller]
        if waiter in self._in_spare:
            del self._in_spare[waiter]
            return
        self._admitted[key] -= 1
        self._used -= own
        if not self._admitted[key]:
            del self._admitted[key]
            self._used -= shared

    def _withdraw(self, waiter: _Waiter) -> None:
        key = waiter.demand.key
        self._waiting[key].remove(waiter)
        if not self._waiting[key]:
            self._dequeue(key)

    def _dequeue(self, key: Hashable) -> None:
        """Takes the key out of its caller's queue, and gives that caller the last turn."""
        caller = self._caller_of.pop(key)
        queue = self._queues.pop(caller)
        del self._waiting[key], queue[key]
        if queue:
            self._queues[caller] = queue

    def _admit_waiting(self) -> None:
        self._admit_in_turn()
        self._admit_to_spare()

    def _admit_to_spare(self) -> None:
        room = self._spare - sum(self._in_spare.values())
        for queue in list(self._queues.values()) if room else ():
            waiter = self._waiting[next(iter(queue))][0]
            needed = waiter.demand.shared + waiter.demand.own
            if waiter.caller not in self._held and 0 < needed <= room:
                self._withdraw(waiter)
                self._in_spare[waiter] = needed
                room -= needed
                self._held[waiter.caller] += 1
                waiter.admitted.set()

    def _admit_in_turn(self) -> None:
        while self._queues:
            next_queue = next(iter(self._queues.values()))
            key = next(iter(next_queue))
            waiters = self._waiting[key]
            needed = waiters[0].demand.shared + sum(each.demand.own for each in waiters)
            fits = self._used + needed <= self._capacity
            if self._admitted and key not in self._admitted and not fits:
                return
            self._dequeue(key)
            for waiter in waiters:
                self._admit(waiter)
            self._overtakes = 0
        self._overtakes = 0
