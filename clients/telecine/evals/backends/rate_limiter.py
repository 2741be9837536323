"""Keeps all the requests to one endpoint within its rate limit."""

import asyncio
import logging
import time

import httpx2

log = logging.getLogger(__name__)

MAX_PAUSE_SECONDS = 120  # The openai library does not retry after a longer one.
_NOTABLE_PAUSE_SECONDS = 10


class RateLimiter:
    """Spaces out requests. `on_request` is an HTTP client's hook, so it covers retries too."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._not_before = 0.0
        self._lock = asyncio.Lock()

    async def on_request(self, request: httpx2.Request) -> None:
        async with self._lock:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._not_before = time.monotonic() + self._interval

    def pause(self, seconds: float) -> None:
        """Makes every request wait for as long as one was told to."""
        until = time.monotonic() + seconds
        if until - max(self._not_before, time.monotonic()) >= _NOTABLE_PAUSE_SECONDS:
            log.warning("waiting %.0f s for the endpoint's rate limit", seconds)
        self._not_before = max(self._not_before, until)
