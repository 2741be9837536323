"""The blocking client: AsyncClient on another thread, so it also works inside a notebook."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Generator, Iterable, Sequence
from functools import cache
from typing import Any, Self
from weakref import WeakSet

from telecine._transport.channel import Credentials
from telecine.async_client import AsyncClient
from telecine.types import (
    DEFAULT_SERVER,
    Answer,
    FramePlan,
    LocalFile,
    MediaId,
    Part,
    Query,
    Result,
    ServerInfo,
    Source,
    Transcript,
    Video,
)


@cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Returns the event loop that a process's clients share. A forked child gets its own.

    It is never closed, since gRPC may report a cancelled call after its client has gone.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="telecine", daemon=True).start()
    return loop


class Client:
    """A connection to one model, which threads may share. The methods are AsyncClient's."""

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_SERVER,
        credentials: Credentials | None = None,
        *,
        timeout: float | None = None,
        reconnect_seconds: float = 0,
    ) -> None:
        self._client = AsyncClient(
            address, credentials, timeout=timeout, reconnect_seconds=reconnect_seconds
        )
        self._loop = _background_loop(os.getpid())
        self._is_closed = False
        self._calls = WeakSet[asyncio.Task[Any]]()
        self._generators = WeakSet[AsyncGenerator[Any, None]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        async def finish() -> None:
            others = set(self._calls) - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await asyncio.gather(*(each.aclose() for each in self._generators))
            await self._client.close()

        if not self._is_closed:
            self._wait(finish())
            self._is_closed = True

    def info(self) -> ServerInfo:
        return self._wait(self._client.info())

    def upload(self, file: LocalFile) -> MediaId:
        return self._wait(self._client.upload(file))

    def plan(self, video: Video) -> FramePlan:
        return self._wait(self._client.plan(video))

    def preview(
        self, source: Source, frame_indices: Sequence[int], max_side: int = 192
    ) -> list[bytes]:
        return self._wait(self._client.preview(source, frame_indices, max_side))

    def transcribe(self, source: Source) -> Transcript:
        return self._wait(self._client.transcribe(source))

    def ask(
        self, *parts: Part, choices: Sequence[str] = (), max_tokens: int | None = None
    ) -> Answer:
        return self._wait(self._client.ask(*parts, choices=choices, max_tokens=max_tokens))

    def generate(self, query: Query) -> Answer:
        return self._wait(self._client.generate(query))

    def stream(self, query: Query) -> Generator[str | Answer, None, None]:
        return self._iterate(self._client.stream(query))

    def evaluate(
        self, queries: Iterable[Query], concurrency: int = 64
    ) -> Generator[Result, None, None]:
        return self._iterate(self._client.evaluate(queries, concurrency))

    async def _tracked[T](self, work: Awaitable[T]) -> T:
        """Awaits `work` in a task that `close` can cancel."""
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        return await work

    def _wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        if self._is_closed:
            work.close()
            raise RuntimeError("the client is closed")
        future = asyncio.run_coroutine_threadsafe(self._tracked(work), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this frees the work on the server.

    def _iterate[T](self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        async def next_item() -> T | None:
            self._generators.add(items)
            return await anext(items, None)

        while (item := self._wait(next_item())) is not None:
            try:
                yield item
            except GeneratorExit:
                if not (self._is_closed or sys.is_finalizing()):
                    # Do not wait: the garbage collector may run this on the loop's own thread.
                    asyncio.run_coroutine_threadsafe(self._tracked(items.aclose()), self._loop)
                raise
