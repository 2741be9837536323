"""The cache of embeddings: its tiers, and one computation for all who want a missing entry."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

import torch

from telecine_server import metrics
from telecine_server.cache.tiers import Tier
from telecine_server.cache.write_queue import WriteQueue
from telecine_server.single_flight import SingleFlight
from telecine_server.timing import Stopwatch

MISS = "miss"

Compute = Callable[[], Awaitable[torch.Tensor]]


class Entry(NamedTuple):
    tokens: torch.Tensor
    source: str  # A tier's name, or MISS.


class VisualCache:
    """Looks through its tiers, fastest first, and copies an entry to the tiers that lacked it."""

    def __init__(self, tiers: Sequence[Tier], max_unwritten_bytes: int | None = None) -> None:
        self._tiers = tiers
        self._flights = SingleFlight[Entry]()
        self._writes = WriteQueue(max_unwritten_bytes)

    @asynccontextmanager
    async def pin(self, key: str, compute: Compute, stopwatch: Stopwatch) -> AsyncIterator[Entry]:
        """Keeps the entry from eviction until the block ends.

        The end waits for the entry's writes only if too many are queued. Of several concurrent
        requests, only the one that runs `compute` reports a miss.
        """
        with ExitStack() as pins:
            for tier in self._tiers:
                pins.enter_context(tier.budget.pin(key))
                tier.budget.touch(key)
            shared = self._flights.join(key, lambda: self._fetch(key, compute, stopwatch))
            async with shared as flight:
                if flight.is_leader:
                    entry = await flight.result
                else:
                    with stopwatch.stage("wait"):
                        entry = await flight.result
                    if entry.source == MISS:
                        entry = entry._replace(source=self._tiers[0].name)
                if entry.source != MISS:
                    metrics.CACHE_HITS.labels(entry.source).inc()
                yield entry
                with stopwatch.stage("cache"):
                    for tier in self._tiers:
                        await self._writes.wait_if_full(tier, key)

    async def drain(self) -> None:
        """Waits until every entry has been written."""
        await self._writes.drain()

    async def _fetch(self, key: str, compute: Compute, stopwatch: Stopwatch) -> Entry:
        lacking = []
        with stopwatch.stage("cache"):
            for tier in self._tiers:
                await self._writes.written(tier, key)
                if (tokens := await tier.get(key)) is not None:
                    source = tier.name
                    break
                lacking.append(tier)
        if tokens is None:
            metrics.CACHE_MISSES.inc()
            tokens, source = await compute(), MISS
        for tier in lacking:
            self._writes.add(tier, key, tokens)
        return Entry(tokens, source)
