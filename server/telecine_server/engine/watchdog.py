"""Notices an engine that has died or hung, and fails the requests that wait for it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from telecine_server.engine.base import Engine
from telecine_server.errors import Unavailable

_POLL_SECONDS = 0.2
_POLLS_PER_PING = 5


class EngineWatchdog:
    """An engine has hung if, for the timeout, it owes an answer and makes no progress.

    A quiet engine is pinged, so that it also owes one when it is idle or its clients have left.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: set[asyncio.Timeout] = set()
        self._cause: str | None = None

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        """Marks a block that waits for the engine. It raises Unavailable if the engine is lost."""
        if self._cause:
            raise Unavailable(self._cause)
        try:
            async with asyncio.timeout(None) as deadline:
                self._waiting.add(deadline)
                try:
                    yield
                finally:
                    self._waiting.remove(deadline)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise Unavailable(self._cause) from None

    async def watch(self, timeout: float) -> str:
        """Returns the cause once the engine is lost."""
        self._cause = await self._wait_for_loss(timeout)
        for deadline in self._waiting:
            deadline.reschedule(0)
        return self._cause

    async def _wait_for_loss(self, timeout: float) -> str:
        engine, loop = self._engine, asyncio.get_running_loop()
        ping: asyncio.Task[None] | None = None
        progress, stalled_seconds, polls = engine.progress, 0.0, 0
        try:
            while engine.alive:
                started = loop.time()
                await asyncio.sleep(_POLL_SECONDS)
                polls += 1
                if ping and ping.done():
                    ping.exception()  # A failed ping shows in `alive`.
                    ping = None
                before, progress = progress, engine.progress
                if progress != before or not (self._waiting or ping):
                    stalled_seconds = 0.0
                else:
                    # A long gap means that this process was paused too, as by Ctrl-Z.
                    stalled_seconds += min(loop.time() - started, 5 * _POLL_SECONDS)
                if stalled_seconds >= timeout:
                    return f"the {engine.name} engine has made no progress for {timeout:g} s"
                if not ping and progress == before and polls % _POLLS_PER_PING == 0:
                    ping = asyncio.create_task(engine.ping())
            return f"the {engine.name} engine has stopped; the log above says why"
        finally:
            if ping:
                ping.cancel()
