"""Runs jobs on the long-lived workers of several decoders."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache, partial
from typing import Any

from telecine_media.backends.base import NeedsRestart, decoder_class
from telecine_media.backends.cuda import DeviceError
from telecine_media.backends.gpu import Gpu
from telecine_media.device_budget import DeviceBudget
from telecine_media.errors import UserFacingError
from telecine_media.workers.device_slot import FrameMemory
from telecine_media.workers.groups import CpuWorkers, GpuWorker
from telecine_media.workers.process import (
    Channel,
    Message,
    Receiver,
    WorkerLost,
    WorkerProcess,
    ignore,
    result_of,
)
from telecine_media.workers.scheduler import Scheduler, Ticket

# After one of these, a GPU decoder's process gets no more jobs.
_RETIRING = DeviceError, NeedsRestart, WorkerLost


class WorkerPool:
    def __init__(self, pin_memory: bool, patience: float, budget: DeviceBudget | None) -> None:
        """`patience` is the seconds that a worker may go without a sign of progress."""
        self.patience = patience
        self.scheduler = Scheduler()
        self.sizes = self.scheduler.sizes
        self.gpus: dict[str, Gpu | None] = {}
        self.frame_memory = cache(partial(FrameMemory, budget.frames if budget else 0))
        self._pin_memory, self._device_bytes = pin_memory, budget.worker if budget else 0
        self._workers: dict[str, CpuWorkers | GpuWorker] = {}
        self._turns: dict[Ticket, asyncio.Event] = {}
        self._background: set[asyncio.Task[None]] = set()

    @property
    def on_gpu(self) -> dict[str, bool]:
        return {name: gpu is not None for name, gpu in self.gpus.items()}

    async def start(self, name: str) -> None:
        """Start every worker of a decoder now, so that no request waits for one."""
        decoder, started = decoder_class(name), []
        start = partial(WorkerProcess.start, name, self._pin_memory)
        if self._device_bytes and decoder.may_use_gpu():
            start_on_gpu = partial(start, self._device_bytes, self.frame_memory)
            started.append(process := await start_on_gpu())
            if gpu := process.gpu:
                set_up = partial(self._set_up, name)
                self._workers[name] = GpuWorker(name, start_on_gpu, process, set_up)
                self.gpus[name], self.sizes[name] = gpu, gpu.engines
                self.scheduler.device_bytes[name] = gpu.decoder_bytes
                return

        async def add() -> None:
            started.append(await start())

        self._workers[name] = CpuWorkers(start, started)
        self.gpus[name], self.sizes[name] = None, decoder.worker_count()
        starts = (add() for _ in range(self.sizes[name] - len(started)))
        for error in await asyncio.gather(*starts, return_exceptions=True):
            if error:
                raise error

    async def run(self, ticket: Ticket, job: Message, receive: Receiver = ignore) -> Message:
        """Run the job when its turn comes. `receive` gets the arrays that it gives."""
        self.scheduler.waiting.append(ticket)
        turn = self._turns[ticket] = asyncio.Event()
        self._assign()
        try:
            await turn.wait()
        except BaseException:
            self._release(ticket)
            raise
        finally:
            del self._turns[ticket]
        if trial := self.scheduler.trial(ticket):
            self._in_background(self._run(trial, job, ignore))
        return await self._run(ticket, job, receive)

    async def _run(self, ticket: Ticket, job: Message, receive: Receiver) -> Message:
        assert ticket.decoder
        try:
            channel = await self._workers[ticket.decoder].take()
        except BaseException:
            self._release(ticket)
            raise
        started = time.perf_counter()

        async def receive_untimed(array: Any) -> None:
            nonlocal started
            paused = time.perf_counter()
            await receive(array)
            started += time.perf_counter() - paused

        try:
            reply = await channel.exchange(job, receive_untimed, self.patience)
        except BaseException as error:
            if channel.process.gpu and not isinstance(error, _RETIRING):
                # Other jobs share the process, so it is not killed for a cancel.
                self._in_background(self._stop_job(ticket, channel))
            else:
                await self._finish(ticket, channel, error)
            raise
        seconds = None if "error" in reply else time.perf_counter() - started
        self.scheduler.record(ticket, seconds)
        return await self._finish_with(ticket, channel, reply)

    async def _stop_job(self, ticket: Ticket, channel: Channel) -> None:
        try:
            reply = await channel.stop_job(self.patience)
        except WorkerLost as error:
            await self._finish(ticket, channel, error)
        else:
            await self._finish_with(ticket, channel, reply)

    async def _finish_with(self, ticket: Ticket, channel: Channel, reply: Message) -> Message:
        failure = None
        try:
            return result_of(reply)
        except _RETIRING as error:
            failure = error
            raise
        finally:
            await self._finish(ticket, channel, failure)

    async def _finish(
        self, ticket: Ticket, channel: Channel, failure: BaseException | None
    ) -> None:
        assert ticket.decoder
        try:
            await self._workers[ticket.decoder].give_back(channel, failure)
        finally:
            self._release(ticket)

    def _release(self, ticket: Ticket) -> None:
        self.scheduler.release(ticket)
        self._assign()

    def _assign(self) -> None:
        for ticket in self.scheduler.assign():
            self._turns[ticket].set()

    def _set_up(self, name: str, is_up: bool) -> None:
        (self.scheduler.down.discard if is_up else self.scheduler.down.add)(name)
        self._assign()

    def _in_background(self, work: Coroutine[Any, Any, object]) -> None:
        async def quietly() -> None:
            with suppress(UserFacingError):  # No request waits for it. A lost worker is logged.
                await work

        task = asyncio.create_task(quietly())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def settle(self) -> None:
        """Wait for the trials and the cancelled jobs that are still running."""
        while self._background:
            await asyncio.wait(self._background)

    async def stop(self, *decoders: str) -> None:
        """Stop the workers of these decoders, or of all."""
        for name in decoders or list(self._workers):
            if name in self._workers:
                await self._workers[name].stop()
        await self.settle()
