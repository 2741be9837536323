"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from itertools import islice
from typing import NamedTuple, Self

from telecine._transport.channel import Credentials, check_address
from telecine._transport.connection import ConnectionPool, ServerConnection
from telecine._transport.replicas import Answerer, ReplicaSet
from telecine._transport.router import Router
from telecine.errors import RequestError
from telecine.types import (
    DEFAULT_SERVER,
    Answer,
    FramePlan,
    LocalFile,
    MediaId,
    Message,
    Part,
    Query,
    Result,
    ServerInfo,
    Source,
    Transcript,
    Video,
)


class _Transport(NamedTuple):
    """A client's connections. gRPC ties them to the event loop that opened them."""

    pool: ConnectionPool
    router: Router[ServerConnection]


class AsyncClient:
    """A connection to one model, on one server or many. It connects in the loop that uses it.

    A request that fails raises RequestError. Cancelling one frees its work on the server.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_SERVER,
        credentials: Credentials | None = None,
        *,
        timeout: float | None = None,
        reconnect_seconds: float = 0,
    ) -> None:
        """`timeout` is the deadline of each call except `evaluate`. A request that loses its
        server goes to another replica. If none is left, it waits `reconnect_seconds` for one.
        """
        addresses = [address] if isinstance(address, str) else address
        if not addresses:
            raise ValueError("give at least one address")
        self.address = addresses[0]
        self._addresses = list(addresses)
        self._credentials = credentials or Credentials()
        self._timeout, self._reconnect_seconds = timeout, reconnect_seconds
        self._transports: dict[asyncio.AbstractEventLoop, _Transport] = {}
        for each in addresses:
            check_address(each, self._credentials, each)

    @property
    def _transport(self) -> _Transport:
        loop = asyncio.get_running_loop()
        if loop not in self._transports:
            for closed in [other for other in list(self._transports) if other.is_closed()]:
                self._transports.pop(closed, None)
            pool = ConnectionPool(self._credentials, self._timeout)
            replicas = ReplicaSet(self._addresses, pool.connect, self._reconnect_seconds)
            self._transports[loop] = _Transport(pool, Router(replicas, pool.hasher))
        return self._transports[loop]

    @property
    def _router(self) -> Router[ServerConnection]:
        return self._transport.router

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections that this event loop has opened."""
        if transport := self._transports.get(asyncio.get_running_loop()):
            transport.router.replicas.close()
            await transport.pool.aclose()

    async def info(self) -> ServerInfo:
        """Describe the model, its options, the engine and the device."""
        return await self._router.replicas.seeds[self.address].info()

    async def upload(self, file: LocalFile) -> MediaId:
        """Make sure that the server has the file. Queries do this for themselves."""
        media = await self._router.call([file], lambda server: server.upload(file))
        if self._router.replicas.has_several:
            self._transport.pool.uploaded[media] = file
        return media

    async def plan(self, video: Video) -> FramePlan:
        """Return the frames that the model would see, without decoding them."""
        return await self._router.call([video.source], lambda server: server.plan(video))

    async def preview(
        self, source: Source, frame_indices: Sequence[int], max_side: int = 192
    ) -> list[bytes]:
        """Return up to 64 of a video's frames, as small JPEG files."""
        return await self._router.call(
            [source], lambda server: server.preview(source, frame_indices, max_side)
        )

    async def transcribe(self, source: Source) -> Transcript:
        """Return a video's speech as timed text, from the server's speech model."""
        return await self._router.call([source], lambda server: server.transcribe(source))

    async def ask(
        self, *parts: Part, choices: Sequence[str] = (), max_tokens: int | None = None
    ) -> Answer:
        """Answer one user message. Put a video first, so that its questions share a prefill."""
        return await self.generate(Query([Message(parts)], choices=choices, max_tokens=max_tokens))

    async def generate(self, query: Query) -> Answer:
        """Answer a query."""
        *_, answer = [event async for event in self.stream(query)]
        assert isinstance(answer, Answer)
        return answer

    async def stream(self, query: Query) -> AsyncGenerator[str | Answer, None]:
        """Yield text as it is generated, and last the Answer."""
        first, rest = await self._router.call(
            query.sources, lambda server: server.start_stream(query)
        )
        async with aclosing(rest):
            yield first
            async for event in rest:
                yield event

    @contextmanager
    def batch(self) -> Iterator[Answerer]:
        """Give a function like `generate` whose concurrent calls share a stream to each replica."""
        with self._router.batches() as batch_of:

            def answer(query: Query) -> Awaitable[Answer]:
                return self._router.call(query.sources, lambda server: batch_of(server)(query))

            yield answer

    async def evaluate(
        self, queries: Iterable[Query], concurrency: int = 64
    ) -> AsyncGenerator[Result, None]:
        """Yield each query's result as it finishes. Losing the server, or a bad token, raises."""
        if concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, not {concurrency}")
        waiting = enumerate(queries)
        running: set[asyncio.Task[Result]] = set()
        finished = asyncio.Queue[asyncio.Task[Result]]()  # asyncio.wait would visit every task.
        with self.batch() as answer:
            try:
                while True:
                    for index, query in islice(waiting, concurrency - len(running)):
                        task = asyncio.create_task(_result(index, answer, query))
                        task.add_done_callback(finished.put_nowait)
                        running.add(task)
                    if not running:
                        return
                    task = await finished.get()
                    running.remove(task)
                    yield task.result()
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)


async def _result(index: int, answer: Answerer, query: Query) -> Result:
    try:
        return Result(index, answer=await answer(query))
    except RequestError as error:
        if error.ends_run:
            raise
        return Result(index, error=error)
