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
from telecine_media.errors import UserFacingError
from telecine_media.limits import DeviceBudget
from telecine_media.observer import DecodeObserver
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
from telecine_media.workers.scheduler import Job, Scheduler

# After one of these, a GPU decoder's process gets no more jobs.
_RETIRING = DeviceError, NeedsRestart, WorkerLost


class WorkerPool:
    def __init__(
        self,
        pin_memory: bool,
        stall_timeout_s: float,
        budget: DeviceBudget | None,
        observer: DecodeObserver,
    ) -> None:
        """`stall_timeout_s` is the seconds that a worker may go without a sign of progress."""
        self.stall_timeout_s = stall_timeout_s
        self.observer = observer
        self.scheduler = Scheduler()
        self.sizes = self.scheduler.sizes
        self.gpus: dict[str, Gpu | None] = {}
        self.frame_memory = cache(partial(FrameMemory, budget.frames if budget else 0))
        self._pin_memory, self._device_bytes = pin_memory, budget.worker if budget else 0
        self._workers: dict[str, CpuWorkers | GpuWorker] = {}
        self._turns: dict[Job, asyncio.Event] = {}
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

    async def run(self, job: Job, message: Message, receive: Receiver = ignore) -> Message:
        """Run the job when its turn comes. `receive` gets the arrays that it gives."""
        self.scheduler.waiting.append(job)
        turn = self._turns[job] = asyncio.Event()
        self._assign()
        try:
            await turn.wait()
        except BaseException:
            self._release(job)
            raise
        finally:
            del self._turns[job]
        if trial := self.scheduler.trial(job):
            self._in_background(self._run(trial, message, ignore))
        return await self._run(job, message, receive)

    async def _run(self, job: Job, message: Message, receive: Receiver) -> Message:
        assert job.decoder
        try:
            channel = await self._workers[job.decoder].take()
        except BaseException:
            self._release(job)
            raise
        started = time.perf_counter()

        async def receive_untimed(array: Any) -> None:
            nonlocal started
            paused = time.perf_counter()
            await receive(array)
            started += time.perf_counter() - paused

        try:
            reply = await channel.exchange(message, receive_untimed, self.stall_timeout_s)
        except BaseException as error:
            if channel.process.gpu and not isinstance(error, _RETIRING):
                # Other jobs share the process, so it is not killed for a cancel.
                self._in_background(self._stop_job(job, channel))
            else:
                await self._finish(job, channel, error)
            raise
        seconds = None if "error" in reply else time.perf_counter() - started
        self.scheduler.record(job, seconds)
        return await self._finish_with(job, channel, reply)

    async def _stop_job(self, job: Job, channel: Channel) -> None:
        try:
            reply = await channel.stop_job(self.stall_timeout_s)
        except WorkerLost as error:
            await self._finish(job, channel, error)
        else:
            await self._finish_with(job, channel, reply)

    async def _finish_with(self, job: Job, channel: Channel, reply: Message) -> Message:
        failure = None
        try:
            return result_of(reply)
        except _RETIRING as error:
            failure = error
            raise
        finally:
            await self._finish(job, channel, failure)

    async def _finish(self, job: Job, channel: Channel, failure: BaseException | None) -> None:
        assert job.decoder
        try:
            await self._workers[job.decoder].give_back(channel, failure)
        finally:
            self._release(job)

    def _release(self, job: Job) -> None:
        self.scheduler.release(job)
        self._assign()

    def _assign(self) -> None:
        for job in self.scheduler.assign():
            self._turns[job].set()

    def _set_up(self, name: str, is_up: bool) -> None:
        if is_up:
            self.scheduler.down.discard(name)
        else:
            self.scheduler.down.add(name)
            self.observer.on_restart(name)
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
