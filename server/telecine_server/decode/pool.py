"""Long-lived decode workers. One that is cancelled, hangs or crashes is killed and replaced."""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from telecine_server import errors, limits
from telecine_server.decode.slot import Slot, anonymous_file

Message = dict[str, Any]
Receiver = Callable[[Any], Awaitable[None]]

_LONGEST_REPLY = 2**28


async def _ignore(array: Any) -> None:
    pass


class _Worker:
    def __init__(self, process: Process, slot: Slot) -> None:
        self.process = process
        self._slot = slot

    @classmethod
    async def start(cls, decoder: str) -> "_Worker":
        descriptor = anonymous_file()
        process = await asyncio.create_subprocess_exec(
            # -P keeps the working directory off the module path.
            *(sys.executable, "-P", "-m", "telecine_server.decode.worker"),
            *(decoder, str(descriptor)),
            stdin=PIPE,
            stdout=PIPE,
            pass_fds=[descriptor],
            limit=_LONGEST_REPLY,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the server, which then stops its workers.
        )
        return cls(process, Slot(descriptor))

    async def exchange(self, job: Message, receive: Receiver) -> Message:
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        stdin.write(json.dumps(job).encode() + b"\n")
        while True:
            try:
                async with asyncio.timeout(limits.DECODER_SILENCE_SECONDS):
                    line = await stdout.readline()
            except TimeoutError:
                raise errors.ServerError("the decoder hung on this file, and was killed") from None
            if not line.endswith(b"\n"):
                raise errors.ServerError("the decoder crashed on this file")
            reply: Message = json.loads(line)
            if "array" not in reply:
                return reply
            await receive(await asyncio.to_thread(self._slot.read, reply["array"]))
            stdin.write(b"\n")

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        try:
            await self.process.communicate()
        finally:
            self._slot.close()


class WorkerPool:
    def __init__(self, decoder: str, size: int) -> None:
        self.size = size
        self._decoder = decoder
        self._turns = asyncio.Semaphore(size)
        self._idle: list[_Worker] = []

    async def start(self) -> None:
        """Start every worker now, so that no request waits for one."""
        await asyncio.gather(*(self.run({"job": "ping"}) for _ in range(self.size)))

    async def run(self, job: Message, receive: Receiver = _ignore) -> Message:
        """Run the job on the next free worker, in order of asking. `receive` gets its arrays."""
        async with self._turns:
            worker = await self._take()
            try:
                reply = await worker.exchange(job, receive)
            except BaseException:
                await worker.kill()
                raise
            self._idle.append(worker)
        if "error" in reply:
            raise getattr(errors, reply["error"])(reply["message"])
        result: Message = reply["done"]
        return result

    async def _take(self) -> _Worker:
        while self._idle:
            worker = self._idle.pop()
            if worker.process.returncode is None:
                return worker
            await worker.kill()
        return await _Worker.start(self._decoder)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().kill()
