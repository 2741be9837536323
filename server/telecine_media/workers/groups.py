"""A decoder's workers: a process for each job on the CPU, or one shared process on the GPU."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from telecine_media.backends.base import NeedsRestart
from telecine_media.errors import UserFacingError, first_line
from telecine_media.workers.process import Channel, WorkerLost, WorkerProcess

log = logging.getLogger(__name__)

Starter = Callable[[], Awaitable[WorkerProcess]]

_LONGEST_BACKOFF_SECONDS = 60


class CpuWorkers:
    """A worker that fails is killed, and the next job that needs one starts another."""

    def __init__(self, start: Starter, started: list[WorkerProcess]) -> None:
        self._start, self._idle = start, started

    async def take(self) -> Channel:
        while self._idle:
            if (process := self._idle.pop()).is_alive:
                return process.channels[0]
            await process.close()
        return (await self._start()).channels[0]

    async def give_back(self, channel: Channel, failure: BaseException | None) -> None:
        if failure:
            await channel.process.close()
        else:
            self._idle.append(channel.process)

    async def stop(self) -> None:
        while self._idle:
            await self._idle.pop().close()


class GpuWorker:
    """After a failure the process takes no more jobs, and is replaced once its others have ended.

    Each failure in a row doubles the wait before the next start.
    """

    def __init__(
        self, name: str, start: Starter, process: WorkerProcess, set_up: Callable[[bool], None]
    ) -> None:
        """`set_up` is told each time that the worker comes up or goes down."""
        self._name, self._start, self._set_up = name, start, set_up
        self._failures = 0
        self._retired, self._returned = asyncio.Event(), asyncio.Event()
        self._next_start = asyncio.Event()
        self._start_error: str | None = None
        self._process, self._idle = process, list(process.channels)
        self._supervisor = asyncio.create_task(self._supervise())

    async def take(self) -> Channel:
        while self._retired.is_set():
            await self._next_start.wait()
            if self._start_error:
                raise UserFacingError(f"{self._name} does not start: {self._start_error}")
        return self._idle.pop()

    async def give_back(self, channel: Channel, failure: BaseException | None) -> None:
        if isinstance(failure, WorkerLost):
            self._process.kill()  # A hung thread cannot be stopped in any other way.
        if failure:
            self._retire(failure)
        elif not self._retired.is_set():
            self._failures = 0
        self._idle.append(channel)
        self._returned.set()

    def _retire(self, cause: BaseException) -> None:
        if self._retired.is_set():
            return
        is_routine = isinstance(cause, NeedsRestart)
        self._failures += not is_routine
        level = logging.INFO if is_routine else logging.WARNING
        log.log(level, "decoder %s is restarting: %s", self._name, cause)
        self._retired.set()
        self._set_up(False)

    async def _supervise(self) -> None:
        while True:
            await self._wait_until_retired()
            while len(self._idle) < len(self._process.channels):
                self._returned.clear()
                await self._returned.wait()
            await self._process.close()
            while self._retired.is_set():
                await self._replace()

    async def _wait_until_retired(self) -> None:
        async def watch() -> None:
            await self._process.exited()
            self._retire(WorkerLost("its process ended"))

        watcher = asyncio.create_task(watch())
        try:
            await self._retired.wait()
        finally:
            watcher.cancel()

    async def _replace(self) -> None:
        if self._failures > 1:
            await asyncio.sleep(min(2 ** (self._failures - 2), _LONGEST_BACKOFF_SECONDS))
        try:
            self._process = await self._start()
        except Exception as error:
            self._failures += 1
            self._start_error = first_line(error)
            log.warning("decoder %s does not start: %s", self._name, self._start_error)
        else:
            self._idle, self._start_error = list(self._process.channels), None
            self._retired.clear()
            self._set_up(True)
        self._next_start.set()
        self._next_start = asyncio.Event()

    async def stop(self) -> None:
        self._supervisor.cancel()
        with suppress(asyncio.CancelledError):
            await self._supervisor
        self._retired.set()
        self._start_error = "the server is stopping"
        self._next_start.set()
        await self._process.close()
