"""The server's end of a worker process. `main.py` is the other end, and gives the protocol."""

import asyncio
import json
import os
import socket
import sys
from asyncio.subprocess import DEVNULL, Process
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any

from telecine_media import errors, limits
from telecine_media.backends.base import NeedsRestart
from telecine_media.backends.cuda import DeviceError
from telecine_media.backends.gpu import MAX_ENGINES, GpuInfo
from telecine_media.memfd import memfd_create
from telecine_media.workers.slots import DeviceSlotReader, FrameAllocator, HostSlot

Message = dict[str, Any]
Receiver = Callable[[Any], Awaitable[None]]

_MAX_REPLY_BYTES = 2**28
_STANDARD_ERROR = 2
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Without these, glibc may return each frame's memory to the kernel and fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
}
_ERRORS = vars(errors) | {error.__name__: error for error in (DeviceError, NeedsRestart)}


class WorkerLost(errors.UserFacingError):
    """The process hung or crashed."""


class JobNotStarted(WorkerLost):
    """The process had hung or crashed before it read the job, so another can run the job."""


async def ignore(array: Any) -> None:
    pass


def result_of(reply: Message) -> Message:
    """Returns the result in a job's last reply, or raises the error that it names."""
    if "error" in reply:
        raise _ERRORS[reply["error"]](reply["message"])
    result: Message = reply["done"]
    return result


class Channel:
    """The connection to one thread of a worker, which runs one job at a time."""

    def __init__(
        self, process: "WorkerProcess", streams: tuple[asyncio.StreamReader, asyncio.StreamWriter]
    ) -> None:
        self.process = process
        self._reader, self._writer = streams
        self.device_slot: DeviceSlotReader | None = None

    async def exchange(self, job: Message, receive: Receiver, stall_timeout_s: float) -> Message:
        """Runs a job, and returns its last reply."""
        self._writer.write(json.dumps(job).encode() + b"\n")
        try:
            await self._next_message(stall_timeout_s)
        except WorkerLost:
            raise JobNotStarted("the decoder had stopped before it got the file") from None
        while "array" in (reply := await self._reply(stall_timeout_s)):
            slot = self.device_slot or self.process.slot
            try:
                array = await asyncio.to_thread(slot.read, reply["array"])
            except (OSError, MemoryError) as error:
                raise errors.shortage_behind(error) or error from None
            await receive(array)
            self._writer.write(b"\n")
        return reply

    async def stop_job(self, stall_timeout_s: float) -> Message:
        """Ends an exchange that was interrupted. The thread stops at its next frame or beat."""
        self._writer.write(b"stop\n")
        while "array" in (reply := await self._reply(stall_timeout_s)):
            pass
        return reply

    async def _reply(self, stall_timeout_s: float) -> Message:
        while "beat" in (reply := await self._next_message(stall_timeout_s)):
            pass
        return reply

    async def _next_message(self, stall_timeout_s: float) -> Message:
        try:
            async with asyncio.timeout(stall_timeout_s):
                line = await self._reader.readline()
        except TimeoutError:
            raise WorkerLost("the decoder hung on this file, and was killed") from None
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            raise WorkerLost("the decoder crashed on this file")
        message: Message = json.loads(line)
        return message

    async def close(self) -> None:
        self._writer.close()
        if self.device_slot:
            with suppress(DeviceError):  # A context that has failed frees nothing.
                await asyncio.to_thread(self.device_slot.close)


class WorkerProcess:
    """A running worker. It has one channel on the CPU, or one for each NVDEC engine."""

    def __init__(self, process: Process, slot: HostSlot) -> None:
        self._process, self.slot = process, slot
        self.channels: list[Channel] = []
        self.gpu: GpuInfo | None = None

    @classmethod
    async def start(
        cls,
        decoder: str,
        pin_memory: bool,
        device_bytes: int = 0,
        frame_allocator: Callable[[], FrameAllocator] | None = None,
    ) -> "WorkerProcess":
        """Starts a worker. With `device_bytes`, it decodes on the GPU if the decoder can."""
        try:
            worker = await cls._spawn(decoder, pin_memory, MAX_ENGINES if device_bytes else 1)
        except OSError as error:
            message = f"a decoder cannot be started now ({error.strerror}): try again"
            raise errors.OutOfResources(message) from error
        try:
            await worker._handshake(device_bytes, frame_allocator)
        except BaseException as error:
            await worker.close()
            if isinstance(error, WorkerLost):
                raise errors.UserFacingError("a decoder crashed or hung as it started") from None
            raise
        return worker

    @classmethod
    async def _spawn(cls, decoder: str, pin_memory: bool, channels: int) -> "WorkerProcess":
        with ExitStack() as on_failure, ExitStack() as passed:
            descriptors, sockets = [memfd_create("telecine-frames")], []
            slot = HostSlot(descriptors[0], pin_memory)
            on_failure.callback(slot.close)
            for _ in range(channels):
                ours, theirs = socket.socketpair()
                descriptors.append(passed.enter_context(theirs).fileno())
                sockets.append(on_failure.enter_context(ours))
            process = await asyncio.create_subprocess_exec(
                # -P keeps the working directory off the module path.
                *(sys.executable, "-P", "-m", "telecine_media.workers.main"),
                *(decoder, *map(str, descriptors)),
                stdin=DEVNULL,
                stdout=_STANDARD_ERROR,  # Whatever a library prints goes to the log.
                pass_fds=descriptors,
                env=os.environ | _ENVIRONMENT,
                # Its own process group keeps Ctrl-C from it: the server stops its workers. It stays
                # in the server's session, since Linux compares niceness only within a session.
                process_group=0,
            )
            on_failure.pop_all()
        worker = cls(process, slot)
        try:
            for ours in sockets:
                streams = await asyncio.open_unix_connection(sock=ours, limit=_MAX_REPLY_BYTES)
                worker.channels.append(Channel(worker, streams))
        except BaseException:
            await worker.close()
            raise
        return worker

    async def _handshake(
        self, device_bytes: int, frame_allocator: Callable[[], FrameAllocator] | None
    ) -> None:
        async def ask(channel: Channel, **job: Any) -> Message:
            # The imports may take far longer than any job.
            return result_of(await channel.exchange(job, ignore, limits.WORKER_START_TIMEOUT_S))

        result = await ask(self.channels[0], job="start", device_bytes=device_bytes)
        gpu = self.gpu = GpuInfo(**result["gpu"]) if result["gpu"] else None
        while len(self.channels) > (gpu.engines if gpu else 1):
            await self.channels.pop().close()
        if gpu and frame_allocator:
            allocator = await asyncio.to_thread(frame_allocator)
            for channel in self.channels:
                slot = await asyncio.to_thread(DeviceSlotReader, gpu.slot_bytes, allocator)
                channel.device_slot = slot
                await ask(channel, job="attach", handle=slot.handle)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def exited(self) -> None:
        await self._process.wait()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    async def close(self) -> None:
        self.kill()
        try:
            await self.exited()
        finally:
            self.slot.close()
            while self.channels:
                await self.channels.pop().close()
