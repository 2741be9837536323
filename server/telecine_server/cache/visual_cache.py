"""Looks through the tiers, and has missing tokens made once however many queries want them."""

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


class Entry(NamedTuple):
    tokens: torch.Tensor
    source: str  # A tier's name, or MISS.


class VisualCache:
    def __init__(self, tiers: Sequence[Tier]) -> None:
        """The fastest tier comes first. New tokens are written to every tier."""
        self._tiers = tiers
        self._flights = SingleFlight[tuple[Entry, asyncio.Task[None] | None]]()
        self._storing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def hold(
        self, key: str, make: Callable[[], Awaitable[torch.Tensor]], stopwatch: Stopwatch
    ) -> AsyncIterator[Entry]:
        """The entry, pinned until the block ends. Only the query that has it made sees a miss.

        It is written to the tiers that lack it while the block runs, and is in them by its end.
        """
        with ExitStack() as pins:
            for tier in self._tiers:
                pins.enter_context(tier.budget.pin(key))
                tier.budget.touch(key)
            async with self._flights.join(key, lambda: self._fetch(key, make, stopwatch)) as seat:
                if seat.started_it:
                    entry, storing = await seat.result
                else:
                    with stopwatch.stage("wait"):
                        entry, storing = await seat.result
                    if entry.source == MISS:
                        entry = entry._replace(source=self._tiers[0].name)
                if entry.source != MISS:
                    metrics.CACHE_HITS.labels(entry.source).inc()
                yield entry
                if storing:
                    with stopwatch.stage("cache"):
                        await asyncio.shield(storing)

    async def _fetch(
        self, key: str, make: Callable[[], Awaitable[torch.Tensor]], stopwatch: Stopwatch
    ) -> tuple[Entry, asyncio.Task[None] | None]:
        lacking = []
        with stopwatch.stage("cache"):
            for tier in self._tiers:
                if (tokens := await tier.get(key)) is not None:
                    source = tier.name
                    break
                lacking.append(tier)
        if tokens is None:
            metrics.CACHE_MISSES.inc()
            tokens, source = await make(), MISS
        if not lacking:
            return Entry(tokens, source), None
        self._storing.add(storing := asyncio.create_task(_store(key, tokens, lacking)))
        storing.add_done_callback(self._storing.discard)
        return Entry(tokens, source), storing


async def _store(key: str, tokens: torch.Tensor, tiers: Sequence[Tier]) -> None:
    for tier in tiers:
        await tier.put(key, tokens)
