"""Keeps all the requests to one endpoint within its rate limit."""

import asyncio
import time
from contextlib import suppress

import httpx2

_MAX_PAUSE_SECONDS = 120


class RateLimiter:
    """Spaces out requests. Its methods are an HTTP client's hooks, so it covers retries too."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._not_before = 0.0
        self._lock = asyncio.Lock()

    async def on_request(self, request: httpx2.Request) -> None:
        async with self._lock:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._not_before = time.monotonic() + self._interval

    async def on_response(self, response: httpx2.Response) -> None:
        """Makes every request wait for the Retry-After that one was given."""
        if response.status_code == 429:
            with suppress(ValueError):
                pause = min(float(response.headers.get("retry-after", 1)), _MAX_PAUSE_SECONDS)
                self._not_before = max(self._not_before, time.monotonic() + pause)
