"""Writes entries to the cache's tiers behind the queries that made them."""

import asyncio
from collections import defaultdict

import torch

from telecine_media.host import usable_memory
from telecine_server.cache.tiers import Tier

_LEAST_BYTES = 2**20  # What a small entry counts as, so that their number is bounded too.


class WriteQueue:
    """Each tier takes one entry at a time, in the order in which they came."""

    def __init__(self, limit: int | None = None) -> None:
        """With more than `limit` bytes unwritten, `wait_if_full` waits."""
        self._limit = min(2 * 2**30, usable_memory() // 8) if limit is None else limit
        self._unwritten = 0
        self._tasks: dict[tuple[Tier, str], asyncio.Task[None]] = {}
        self._turns = defaultdict[Tier, asyncio.Lock](asyncio.Lock)

    def add(self, tier: Tier, key: str, tokens: torch.Tensor) -> None:
        if (tier, key) not in self._tasks and tokens.nbytes <= tier.budget.limit:
            self._unwritten += max(tokens.nbytes, _LEAST_BYTES)
            self._tasks[tier, key] = asyncio.create_task(self._write(tier, key, tokens))

    async def written(self, tier: Tier, key: str) -> None:
        """Waits for any write of this entry to this tier."""
        if task := self._tasks.get((tier, key)):
            await asyncio.shield(task)

    async def wait_if_full(self, tier: Tier, key: str) -> None:
        if self._unwritten > self._limit:
            await self.written(tier, key)

    async def drain(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks.values())

    async def _write(self, tier: Tier, key: str, tokens: torch.Tensor) -> None:
        try:
            async with self._turns[tier]:
                await tier.put(key, tokens)
        finally:
            self._unwritten -= max(tokens.nbytes, _LEAST_BYTES)
            del self._tasks[tier, key]
