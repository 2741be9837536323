"""Keeps all the requests to one endpoint within its rate limit."""

import asyncio
import time
from contextlib import suppress
from typing import Any

_LONGEST_PAUSE_SECONDS = 120


class Pacing:
    """Hooks for an HTTP client, so that retries are paced too."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._not_before = 0.0
        self._queue = asyncio.Lock()

    async def before(self, request: Any) -> None:
        async with self._queue:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._not_before = time.monotonic() + self._interval

    async def after(self, response: Any) -> None:
        """When one request is told to wait, all do."""
        if response.status_code == 429:
            with suppress(ValueError):
                pause = min(float(response.headers.get("retry-after", 1)), _LONGEST_PAUSE_SECONDS)
                self._not_before = max(self._not_before, time.monotonic() + pause)
