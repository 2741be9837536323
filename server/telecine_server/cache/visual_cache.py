"""The cache of embeddings: its tiers, and one computation for all who want a missing entry."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

import torch

from telecine_server import metrics
from telecine_server.cache.tiers import Tier
from telecine_server.single_flight import SingleFlight
from telecine_server.timing import Stopwatch

MISS = "miss"

Compute = Callable[[], Awaitable[torch.Tensor]]


class Entry(NamedTuple):
    tokens: torch.Tensor
    source: str  # A tier's name, or MISS.


class VisualCache:
    """Looks through its tiers, fastest first, and copies an entry to the tiers that lacked it."""

    def __init__(self, tiers: Sequence[Tier]) -> None:
        self._tiers = tiers
        self._flights = SingleFlight[tuple[Entry, asyncio.Task[None] | None]]()
        self._writes: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def pin(self, key: str, compute: Compute, stopwatch: Stopwatch) -> AsyncIterator[Entry]:
        """Keeps the entry from eviction until the block ends, and by then it has been written.

        Of several concurrent requests, only the one that runs `compute` reports a miss.
        """
        with ExitStack() as pins:
            for tier in self._tiers:
                pins.enter_context(tier.budget.pin(key))
                tier.budget.touch(key)
            shared = self._flights.join(key, lambda: self._fetch(key, compute, stopwatch))
            async with shared as flight:
                if flight.is_leader:
                    entry, write = await flight.result
                else:
                    with stopwatch.stage("wait"):
                        entry, write = await flight.result
                    if entry.source == MISS:
                        entry = entry._replace(source=self._tiers[0].name)
                if entry.source != MISS:
                    metrics.CACHE_HITS.labels(entry.source).inc()
                yield entry
                if write:
                    with stopwatch.stage("cache"):
                        await asyncio.shield(write)

    async def _fetch(
        self, key: str, compute: Compute, stopwatch: Stopwatch
    ) -> tuple[Entry, asyncio.Task[None] | None]:
        """Returns the entry, and the task that is writing it to any tiers that lacked it."""
        lacking = []
        with stopwatch.stage("cache"):
            for tier in self._tiers:
                if (tokens := await tier.get(key)) is not None:
                    source = tier.name
                    break
                lacking.append(tier)
        if tokens is None:
            metrics.CACHE_MISSES.inc()
            tokens, source = await compute(), MISS
        if not lacking:
            return Entry(tokens, source), None
        write = asyncio.create_task(_write(key, tokens, lacking))
        self._writes.add(write)
        write.add_done_callback(self._writes.discard)
        return Entry(tokens, source), write


async def _write(key: str, tokens: torch.Tensor, tiers: Sequence[Tier]) -> None:
    for tier in tiers:
        await tier.put(key, tokens)
