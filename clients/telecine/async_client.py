"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from functools import cache, partial
from itertools import count, islice
from typing import Self, TypeVar

from telecine._transport import wire
from telecine._transport.channel import Credentials
from telecine._transport.connection import Link, Links
from telecine._transport.replicas import Replicas, home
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

T = TypeVar("T")


class AsyncClient:
    """A connection to one model, on one server or many. Make and use it within one event loop.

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
        """`timeout` is each call's deadline, but for `evaluate`. A request that loses its server
        goes to another replica. If none is left, it waits `reconnect_seconds` for one.
        """
        if not (addresses := [address] if isinstance(address, str) else address):
            raise ValueError("give at least one address")
        self.address = addresses[0]
        self._links = Links(credentials or Credentials(), timeout)
        self._replicas = Replicas(addresses, self._links.to, reconnect_seconds)
        self._turns = count()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._replicas.close()
        await self._links.aclose()

    async def info(self) -> ServerInfo:
        return await self._replicas.named[self.address].info()

    async def upload(self, file: LocalFile) -> MediaId:
        """Make sure that the server has the file. Queries do this for themselves."""
        media = await self._at_home([file], lambda link: link.upload(file))
        if self._replicas.are_several:
            self._links.uploaded[media] = file
        return media

    async def plan(self, video: Video) -> FramePlan:
        """The frames that the model would see."""
        return await self._at_home([video.source], lambda link: link.plan(video))

    async def preview(
        self, source: Source, frame_indices: Sequence[int], max_side: int = 192
    ) -> list[bytes]:
        """Up to 64 of a video's frames, as small JPEG files."""
        return await self._at_home(
            [source], lambda link: link.preview(source, frame_indices, max_side)
        )

    async def transcribe(self, source: Source) -> Transcript:
        """What the server's speech model hears in a video, with times."""
        return await self._at_home([source], lambda link: link.transcribe(source))

    async def ask(
        self, *parts: Part, choices: Sequence[str] = (), max_tokens: int | None = None
    ) -> Answer:
        """Answer one user message. Put a video first, so that its questions share a prefill."""
        return await self.generate(Query([Message(parts)], choices=choices, max_tokens=max_tokens))

    async def generate(self, query: Query) -> Answer:
        *_, answer = [event async for event in self.stream(query)]
        assert isinstance(answer, Answer)
        return answer

    async def stream(self, query: Query) -> AsyncGenerator[str | Answer, None]:
        """Yield text as it is generated, and last the Answer."""
        response, responses = await self._at_home(query.sources, lambda link: link.begin(query))
        async with aclosing(responses):
            while not response.HasField("answer"):
                yield response.text
                response = await anext(responses)
            await anext(responses, None)  # Lets the call end as a success, not as cancelled.
        yield wire.decode_answer(response.answer)

    @contextmanager
    def batch(self) -> Iterator[Callable[[Query], Awaitable[Answer]]]:
        """A function like `generate` whose concurrent calls share a stream to each replica."""
        with ExitStack() as streams:
            answerer = cache(lambda link: streams.enter_context(link.batch()))
            yield lambda query: self._at_home(query.sources, lambda link: answerer(link)(query))

    async def evaluate(
        self, queries: Iterable[Query], concurrency: int = 64
    ) -> AsyncGenerator[Result, None]:
        """Yield each query's result as it finishes. Losing the server, or a bad token, raises."""
        if concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, not {concurrency}")
        running: set[asyncio.Task[Result]] = set()
        finished = asyncio.Queue[asyncio.Task[Result]]()  # asyncio.wait would visit every task.
        with self.batch() as answer:
            waiting = (partial(_result, n, answer, query) for n, query in enumerate(queries))
            try:
                while True:
                    for start in islice(waiting, concurrency - len(running)):
                        running.add(task := asyncio.create_task(start()))
                        task.add_done_callback(finished.put_nowait)
                    if not running:
                        return
                    running.remove(task := await finished.get())
                    yield task.result()
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    async def _at_home(self, sources: list[Source], call: Callable[[Link], Awaitable[T]]) -> T:
        """Calls the replica that the first file belongs to. Queries with none take turns."""
        key, losses = await self._links.files.key(sources[0]) if sources else None, 0
        while True:
            await self._replicas.ready()
            names = list(self._replicas.live)
            name = names[next(self._turns) % len(names)] if key is None else home(key, names)
            try:
                return await call(self._replicas.live[name])
            except RequestError as error:
                losses = self._replicas.survive(error, name, losses)


async def _result(index: int, answer: Callable[[Query], Awaitable[Answer]], query: Query) -> Result:
    try:
        return Result(index, answer=await answer(query))
    except RequestError as error:
        if error.ends_run:
            raise
        return Result(index, error=error)
