"""Waits for a server that has gone away, and makes sure that the same model has come back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from telecine.answer import ServerInfo
from telecine.errors import RequestError

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1


class Reconnection:
    def __init__(
        self, address: str, seconds: float, ask_info: Callable[[], Awaitable[ServerInfo]]
    ) -> None:
        self._address, self.seconds, self._ask_info = address, seconds, ask_info
        self._known: ServerInfo | None = None
        self._waiting: asyncio.Task[str | None] | None = None
        self._meeting = asyncio.Lock()

    async def meet(self) -> None:
        """Call before any request. A server that has never answered is not waited for."""
        async with self._meeting:
            if self.seconds and not self._known:
                self._known = await self._ask_info()

    async def wait(self) -> None:
        """All who call while the server is away share one wait."""
        if not self._waiting or self._waiting.done():
            self._waiting = asyncio.create_task(self._why_not_back())
        if reason := await asyncio.shield(self._waiting):
            raise ServerGone("UNAVAILABLE", f"the server at {self._address} {reason}")

    async def _why_not_back(self) -> str | None:
        assert self._known
        log.warning("waiting up to %g s for the server at %s", self.seconds, self._address)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.seconds):
                while True:
                    await asyncio.sleep(_PAUSE_SECONDS)  # A dying server may still answer.
                    with suppress(RequestError):
                        name = self._known.difference(await self._ask_info())
                        return name and f"came back with another {name}"
        return f"did not come back within {self.seconds:g} s"

    def close(self) -> None:
        if self._waiting:
            self._waiting.cancel()


class ServerGone(RequestError):
    """It has been waited for already."""
