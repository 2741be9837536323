"""The server's end of a worker process. `worker.py` is the other end, and gives the protocol."""

import asyncio
import json
import os
import socket
import sys
from asyncio.subprocess import DEVNULL, Process
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from telecine_media import errors, limits
from telecine_media.backends.base import NeedsRestart
from telecine_media.backends.cuda import DeviceError
from telecine_media.backends.gpu import MOST_ENGINES, Gpu
from telecine_media.workers.device_slot import FrameMemory, SlotReader
from telecine_media.workers.slot import Slot, anonymous_file

Message = dict[str, Any]
Receiver = Callable[[Any], Awaitable[None]]

_LONGEST_REPLY = 2**28
_STANDARD_ERROR = 2
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc may return each frame's memory to the kernel, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
}
_ERRORS = vars(errors) | {error.__name__: error for error in (DeviceError, NeedsRestart)}


class WorkerLost(errors.UserFacingError):
    """The process hung or crashed."""


async def ignore(array: Any) -> None:
    pass


def result_of(reply: Message) -> Message:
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
        self.device_slot: SlotReader | None = None

    async def exchange(self, job: Message, receive: Receiver, stall_timeout_s: float) -> Message:
        """Run a job, and return its last reply."""
        self._writer.write(json.dumps(job).encode() + b"\n")
        while "array" in (reply := await self._reply(stall_timeout_s)):
            slot = self.device_slot or self.process.slot
            await receive(await asyncio.to_thread(slot.read, reply["array"]))
            self._writer.write(b"\n")
        return reply

    async def stop_job(self, stall_timeout_s: float) -> Message:
        """End an exchange that was interrupted. The thread stops between two frames."""
        self._writer.write(b"stop\n")
        while "array" in (reply := await self._reply(stall_timeout_s)):
            pass
        return reply

    async def _reply(self, stall_timeout_s: float) -> Message:
        while True:
            try:
                async with asyncio.timeout(stall_timeout_s):
                    line = await self._reader.readline()
            except TimeoutError:
                raise WorkerLost("the decoder hung on this file, and was killed") from None
            except ConnectionError:
                line = b""
            if not line.endswith(b"\n"):
                raise WorkerLost("the decoder crashed on this file")
            reply: Message = json.loads(line)
            if "beat" not in reply:
                return reply

    async def close(self) -> None:
        self._writer.close()
        if self.device_slot:
            with suppress(DeviceError):  # A context that has failed frees nothing.
                await asyncio.to_thread(self.device_slot.close)


class WorkerProcess:
    """On the CPU it has one channel. On the GPU it has one for each NVDEC engine."""

    def __init__(self, process: Process, slot: Slot) -> None:
        self._process, self.slot = process, slot
        self.channels: list[Channel] = []
        self.gpu: Gpu | None = None

    @classmethod
    async def start(
        cls,
        decoder: str,
        pin_memory: bool,
        device_bytes: int = 0,
        frame_memory: Callable[[], FrameMemory] | None = None,
    ) -> "WorkerProcess":
        """With `device_bytes`, it decodes on the GPU if the decoder can."""
        pairs = [socket.socketpair() for _ in range(MOST_ENGINES if device_bytes else 1)]
        descriptors = [anonymous_file(), *(theirs.detach() for _, theirs in pairs)]
        slot = Slot(descriptors[0], pin_memory)
        try:
            process = await asyncio.create_subprocess_exec(
                # -P keeps the working directory off the module path.
                *(sys.executable, "-P", "-m", "telecine_media.workers.main"),
                *(decoder, *map(str, descriptors)),
                stdin=DEVNULL,
                stdout=_STANDARD_ERROR,  # Whatever a library prints goes to the log.
                pass_fds=descriptors,
                env=os.environ | _ENVIRONMENT,
                # Ctrl-C is for the server, which then stops its workers. In a session of its own,
                # each would get as much of the cores as the server and engine together.
                process_group=0,
            )
        except BaseException:
            slot.close()
            raise
        finally:
            for descriptor in descriptors[1:]:
                os.close(descriptor)
        worker = cls(process, slot)
        try:
            for ours, _ in pairs:
                streams = await asyncio.open_unix_connection(sock=ours, limit=_LONGEST_REPLY)
                worker.channels.append(Channel(worker, streams))
            await worker._set_up(device_bytes, frame_memory)
        except BaseException:
            await worker.close()
            raise
        return worker

    async def _set_up(
        self, device_bytes: int, frame_memory: Callable[[], FrameMemory] | None
    ) -> None:
        async def ask(channel: Channel, **job: Any) -> Message:
            # The imports may take far longer than any job.
            return result_of(await channel.exchange(job, ignore, limits.WORKER_START_TIMEOUT_S))

        result = await ask(self.channels[0], job="start", device_bytes=device_bytes)
        gpu = self.gpu = result["gpu"] and Gpu(**result["gpu"])
        while len(self.channels) > (gpu.engines if gpu else 1):
            await self.channels.pop().close()
        if gpu and frame_memory:
            memory = await asyncio.to_thread(frame_memory)
            for channel in self.channels:
                slot = await asyncio.to_thread(SlotReader, gpu.slot_bytes, memory)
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
