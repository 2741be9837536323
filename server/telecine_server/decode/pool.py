"""Long-lived decode workers. One that is cancelled, hangs or crashes is killed and replaced."""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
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
    async def start(cls, decoder: str, pin_memory: bool) -> "_Worker":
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
            # Ctrl-C is for the server, which then stops its workers. In a session of its own, each
            # would get as much of the cores as the server and engine together, however nice.
            process_group=0,
        )
        return cls(process, Slot(descriptor, pin_memory))

    async def exchange(self, job: Message, receive: Receiver, patience: float) -> Message:
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        stdin.write(json.dumps(job).encode() + b"\n")
        while True:
            try:
                async with asyncio.timeout(patience):
                    line = await stdout.readline()
            except TimeoutError:
                raise errors.ServerError("the decoder hung on this file, and was killed") from None
            if not line.endswith(b"\n"):
                raise errors.ServerError("the decoder crashed on this file")
            reply: Message = json.loads(line)
            if "beat" in reply:
                continue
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
    """Workers of several decoders. A job goes to the first free one that it can use."""

    def __init__(self, pin_memory: bool, patience: float) -> None:
        """`patience` is the seconds that a worker may go without a sign of progress."""
        self.patience = patience
        self.sizes: dict[str, int] = {}
        self.on_gpu: dict[str, bool] = {}
        self._pin_memory = pin_memory
        self._idle = defaultdict[str, list[_Worker]](list)
        self._busy = Counter[str]()
        self._waiting: list[tuple[Sequence[str], asyncio.Future[str]]] = []

    async def start(self, decoder: str, size: int) -> None:
        """Start every worker now, so that no request waits for one."""
        self.sizes[decoder] = size
        pings = (self.run([decoder], {"job": "ping"}) for _ in range(size))
        for result in await asyncio.gather(*pings, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            self.on_gpu[decoder] = result["on_gpu"]

    async def run(
        self, decoders: Sequence[str], job: Message, receive: Receiver = _ignore
    ) -> Message:
        """Run the job, in order of asking, and say which `decoder` did. `receive` gets arrays."""
        async with self._turn(decoders) as decoder:
            worker, is_new = await self._take(decoder)
            try:
                if is_new:  # Its imports may take far longer than any job.
                    await worker.exchange({"job": "ping"}, _ignore, limits.DECODER_START_SECONDS)
                reply = await worker.exchange(job, receive, self.patience)
            except BaseException:
                await worker.kill()
                raise
            self._idle[decoder].append(worker)
        if "error" in reply:
            raise getattr(errors, reply["error"])(reply["message"])
        return {"decoder": decoder, **reply["done"]}

    @asynccontextmanager
    async def _turn(self, decoders: Sequence[str]) -> AsyncIterator[str]:
        granted: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._waiting.append((decoders, granted))
        self._grant()
        try:
            yield await granted
        finally:
            if not granted.cancelled():
                self._busy[granted.result()] -= 1
            self._grant()

    def _grant(self) -> None:
        for decoders, granted in self._waiting:
            free = (name for name in decoders if self._busy[name] < self.sizes[name])
            if not granted.done() and (name := next(free, None)):
                self._busy[name] += 1
                granted.set_result(name)
        self._waiting = [entry for entry in self._waiting if not entry[1].done()]

    async def _take(self, decoder: str) -> tuple[_Worker, bool]:
        while self._idle[decoder]:
            worker = self._idle[decoder].pop()
            if worker.process.returncode is None:
                return worker, False
            await worker.kill()
        return await _Worker.start(decoder, self._pin_memory), True

    async def stop(self, *decoders: str) -> None:
        """Stop the idle workers of these decoders, or of all."""
        for decoder in decoders or list(self._idle):
            while self._idle[decoder]:
                await self._idle[decoder].pop().kill()
