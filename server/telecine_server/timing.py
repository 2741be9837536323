"""Seconds by stage, for one request's receipt and for the metrics."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)

from telecine_server import metrics


class Stopwatch:
    """Adds up the time that one request spends in each stage."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._started = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def add(self, stage: str, seconds: float) -> None:
        self.seconds[stage] += seconds
        metrics.STAGE_SECONDS.labels(stage).inc(seconds)

    @contextmanager
    def stage(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(stage, time.perf_counter() - started)

    @asynccontextmanager
    async def waiting_for(self, slot: AbstractAsyncContextManager[None]) -> AsyncIterator[None]:
        """Holds the slot until the block ends, and counts the time to get it as waiting."""
        async with AsyncExitStack() as held:
            with self.stage("wait"):
                await held.enter_async_context(slot)
            yield
