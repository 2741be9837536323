"""Runs jobs on the long-lived workers of several decoders."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import cache, partial
from typing import Any

from telecine_media.backends.base import NeedsRestart, decoder_class
from telecine_media.backends.cuda import DeviceError
from telecine_media.backends.gpu import GpuInfo
from telecine_media.errors import UserFacingError, first_line
from telecine_media.limits import DeviceBudget
from telecine_media.observer import DecodeObserver
from telecine_media.workers.process import (
    Channel,
    JobNotStarted,
    Message,
    Receiver,
    WorkerLost,
    WorkerProcess,
    ignore,
    result_of,
)
from telecine_media.workers.scheduler import Job, Scheduler
from telecine_media.workers.slots import FrameAllocator

log = logging.getLogger(__name__)

Starter = Callable[[], Awaitable[WorkerProcess]]

_MAX_BACKOFF_SECONDS = 60
# After one of these, a process gets no more jobs.
_FATAL_TO_PROCESS = DeviceError, NeedsRestart, WorkerLost


class WorkerPool:
    """Holds each decoder's workers, and runs jobs on them in the scheduler's order."""

    def __init__(
        self,
        pin_memory: bool,
        stall_timeout_s: float,
        budget: DeviceBudget | None,
        observer: DecodeObserver,
        cores: int,
    ) -> None:
        """`stall_timeout_s` is the seconds that a worker may go without showing progress."""
        self.stall_timeout_s = stall_timeout_s
        self.observer = observer
        self.scheduler = Scheduler()
        self.sizes = self.scheduler.sizes
        self.gpus: dict[str, GpuInfo | None] = {}  # None for a decoder that runs on the CPU.
        # It needs torch and a GPU, so it is made when the first GPU decoder starts.
        self._frame_allocator = cache(partial(FrameAllocator, budget.frames if budget else 0))
        self._pin_memory, self._cores = pin_memory, cores
        self._device_bytes = budget.worker if budget else 0
        self._workers: dict[str, CpuWorkers | GpuWorker] = {}
        self._assigned: dict[Job, asyncio.Event] = {}
        self._background: set[asyncio.Task[None]] = set()

    @property
    def on_gpu(self) -> dict[str, bool]:
        return {name: gpu is not None for name, gpu in self.gpus.items()}

    async def start(self, name: str, spares: int = 0) -> None:
        """Starts every worker of a decoder and its first spare, so that no request waits."""
        decoder = decoder_class(name)
        started: list[WorkerProcess] = []
        start = partial(WorkerProcess.start, name, self._pin_memory)
        if self._device_bytes and decoder.may_use_gpu():
            start_on_gpu = partial(start, self._device_bytes, self._frame_allocator)
            process = await start_on_gpu()
            if gpu := process.gpu:
                on_state_change = partial(self._on_state_change, name)
                self._workers[name] = GpuWorker(name, start_on_gpu, process, on_state_change)
                self.gpus[name], self.sizes[name] = gpu, gpu.engines
                self.scheduler.device_bytes[name] = gpu.decoder_bytes
                return
            started.append(process)  # Its library has no GPU support, so it is a CPU worker.

        async def add() -> None:
            started.append(await start())

        self._workers[name] = CpuWorkers(start, started)
        self.gpus[name], self.sizes[name] = None, decoder.worker_count(self._cores)
        self.scheduler.spares[name] = spares
        starts = (add() for _ in range(self.sizes[name] + min(spares, 1) - len(started)))
        for error in await asyncio.gather(*starts, return_exceptions=True):
            if error:
                raise error

    async def run(self, job: Job, message: Message, receive: Receiver = ignore) -> Message:
        """Waits for a worker, and sends it the message. `receive` gets each array of the reply."""
        workers = sum(self.sizes.values()) + sum(self.scheduler.spares.values())
        for _ in range(workers):  # Every one of them may have died while it was idle.
            try:
                return await self._queue_and_run(job, message, receive)
            except JobNotStarted:
                log.warning("a worker of decoder %s was lost while idle", job.decoder)
                job.decoder, job.is_spare = None, False
        return await self._queue_and_run(job, message, receive)

    async def _queue_and_run(self, job: Job, message: Message, receive: Receiver) -> Message:
        self.scheduler.waiting.add(job)
        assigned = self._assigned[job] = asyncio.Event()
        self._assign()
        try:
            await assigned.wait()
        except BaseException:
            self._release(job)
            raise
        finally:
            del self._assigned[job]
        if trial := self.scheduler.trial(job):
            self._in_background(self._run(trial, message, ignore))
        return await self._run(job, message, receive)

    async def _run(self, job: Job, message: Message, receive: Receiver) -> Message:
        assert job.decoder
        try:
            channel = await self._workers[job.decoder].acquire()
        except BaseException:
            self._release(job)
            raise
        started = time.perf_counter()

        async def receive_untimed(array: Any) -> None:
            nonlocal started  # Time spent waiting for the consumer is not the decoder's.
            paused = time.perf_counter()
            await receive(array)
            started += time.perf_counter() - paused

        try:
            reply = await channel.exchange(message, receive_untimed, self.stall_timeout_s)
        except BaseException as error:
            if isinstance(error, _FATAL_TO_PROCESS):
                await self._finish(job, channel, error)
            else:  # A cancel, usually. Starting another process would cost far more than this.
                self._in_background(self._stop_job(job, channel))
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
        except _FATAL_TO_PROCESS as error:
            failure = error
            raise
        finally:
            await self._finish(job, channel, failure)

    async def _finish(self, job: Job, channel: Channel, failure: BaseException | None) -> None:
        assert job.decoder
        try:
            await self._workers[job.decoder].release(channel, failure)
        finally:
            self._release(job)

    def _release(self, job: Job) -> None:
        self.scheduler.release(job)
        self._assign()

    def _assign(self) -> None:
        for job in self.scheduler.assign():
            self._assigned[job].set()

    def _on_state_change(self, name: str, is_up: bool) -> None:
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

    async def drain(self) -> None:
        """Waits for the trial jobs and the cancelled jobs that are still running."""
        while self._background:
            await asyncio.wait(self._background)

    async def stop(self, *decoders: str) -> None:
        """Stops the workers of these decoders, or of all."""
        for name in decoders or list(self._workers):
            if name in self._workers:
                await self._workers[name].stop()
        await self.drain()


class CpuWorkers:
    """A CPU decoder's processes, each of which runs one job at a time.

    A process that fails is killed, and the next job that needs one starts another.
    """

    def __init__(self, start: Starter, started: list[WorkerProcess]) -> None:
        self._start, self._idle = start, started
        self._busy: set[WorkerProcess] = set()
        self._unclaimed: list[asyncio.Future[WorkerProcess]] = []  # Started for cancelled jobs.

    async def acquire(self) -> Channel:
        while self._idle and not self._idle[-1].is_alive:
            await self._idle.pop().close()
        process = self._idle.pop() if self._idle else await self._new_process()
        self._busy.add(process)
        return process.channels[0]

    async def _new_process(self) -> WorkerProcess:
        self._unclaimed = [
            each for each in self._unclaimed if not (each.done() and each.exception())
        ]
        start = self._unclaimed.pop() if self._unclaimed else asyncio.ensure_future(self._start())
        try:
            return await asyncio.shield(start)
        except asyncio.CancelledError:
            self._unclaimed.append(start)
            raise

    async def release(self, channel: Channel, failure: BaseException | None) -> None:
        process = channel.process
        if process in self._busy and not failure:
            self._busy.remove(process)
            self._idle.append(process)
        else:
            self._busy.discard(process)
            await process.close()

    async def stop(self) -> None:
        while self._busy:
            self._busy.pop().kill()  # Its job then ends, and closes it.
        for result in await asyncio.gather(*self._unclaimed, return_exceptions=True):
            if isinstance(result, WorkerProcess):
                self._idle.append(result)
        self._unclaimed.clear()
        while self._idle:
            await self._idle.pop().close()


class GpuWorker:
    """A GPU decoder's one process, which runs a job on each NVDEC engine.

    After a failure the process takes no more jobs, and is replaced once its other jobs have ended.
    Each failure in a row doubles the wait before the next start.
    """

    def __init__(
        self,
        name: str,
        start: Starter,
        process: WorkerProcess,
        on_state_change: Callable[[bool], None],
    ) -> None:
        """`on_state_change` is called with whether the worker is up, whenever that changes."""
        self._name, self._start, self._on_state_change = name, start, on_state_change
        self._failures = 0
        self._retired, self._returned = asyncio.Event(), asyncio.Event()
        self._next_start = asyncio.Event()
        self._start_error: str | None = None
        self._process, self._idle = process, list(process.channels)
        self._supervisor = asyncio.create_task(self._supervise())

    async def acquire(self) -> Channel:
        while self._retired.is_set():
            await self._next_start.wait()
            if self._start_error:
                raise UserFacingError(f"{self._name} does not start: {self._start_error}")
        return self._idle.pop()

    async def release(self, channel: Channel, failure: BaseException | None) -> None:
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
        if not is_routine:
            self._failures += 1
        level = logging.INFO if is_routine else logging.WARNING
        log.log(level, "decoder %s is restarting: %s", self._name, cause)
        self._retired.set()
        self._on_state_change(False)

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
            await asyncio.sleep(min(2 ** (self._failures - 2), _MAX_BACKOFF_SECONDS))
        try:
            self._process = await self._start()
        except Exception as error:
            self._failures += 1
            self._start_error = first_line(error)
            log.warning("decoder %s does not start: %s", self._name, self._start_error)
        else:
            self._idle, self._start_error = list(self._process.channels), None
            self._retired.clear()
            self._on_state_change(True)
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
