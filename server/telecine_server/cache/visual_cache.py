"""Looks through the tiers, and has missing tokens made once however many queries want them."""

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
        self._flights = SingleFlight[Entry]()

    @asynccontextmanager
    async def hold(
        self, key: str, make: Callable[[], Awaitable[torch.Tensor]], stopwatch: Stopwatch
    ) -> AsyncIterator[Entry]:
        """The entry, pinned until the block ends. Only the query that has it made sees a miss."""
        with ExitStack() as pins:
            for tier in self._tiers:
                pins.enter_context(tier.budget.pin(key))
                tier.budget.touch(key)
            async with self._flights.join(key, lambda: self._fetch(key, make, stopwatch)) as seat:
                if seat.started_it:
                    entry = await seat.result
                else:
                    with stopwatch.stage("wait"):
                        entry = await seat.result
                    if entry.source == MISS:
                        entry = entry._replace(source=self._tiers[0].name)
                if entry.source != MISS:
                    metrics.CACHE_HITS.labels(entry.source).inc()
                yield entry

    async def _fetch(
        self, key: str, make: Callable[[], Awaitable[torch.Tensor]], stopwatch: Stopwatch
    ) -> Entry:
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
        with stopwatch.stage("cache"):
            for tier in lacking:
                await tier.put(key, tokens)
        return Entry(tokens, source)
