"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from itertools import islice
from typing import Self, TypeVar

from telecine import wire
from telecine.answer import Answer, FramePlan, Result, ServerInfo, Transcript
from telecine.channel import Credentials, make_stub, open_channel
from telecine.errors import RequestError
from telecine.evaluation_stream import EvaluationStream
from telecine.query import (
    DEFAULT_SERVER,
    Image,
    LocalFile,
    MediaId,
    Message,
    Part,
    Query,
    ServerPath,
    Source,
    Video,
)
from telecine.reconnection import Reconnection, ServerGone
from telecine.uploads import Uploads
from telecine_proto import pb

T = TypeVar("T")

_MOST_RESENDS = 2  # Of an upload that the server has dropped to stay within its budget.
_MOST_LOSSES = 3  # A request that keeps taking the server down is given up.


class AsyncClient:
    """A connection to one server. Make and use it within one event loop.

    A request that fails raises RequestError. Cancelling one frees its work on the server.
    """

    def __init__(
        self,
        address: str = DEFAULT_SERVER,
        credentials: Credentials | None = None,
        *,
        timeout: float | None = None,
        reconnect_seconds: float = 0,
    ) -> None:
        """`timeout` is each call's deadline, but for `evaluate`. With `reconnect_seconds`, requests
        that lose the server wait that long for it, and are sent again.
        """
        self.address, credentials = address, credentials or Credentials()
        self._channel = open_channel(address, credentials)
        self._stub = make_stub(self._channel, credentials, timeout)
        self._reconnection = Reconnection(address, reconnect_seconds, self.info)
        self._uploads = Uploads(self._stub)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._reconnection.close()
        await self._channel.close()

    async def info(self) -> ServerInfo:
        with wire.calling(self.address):
            return wire.decode_info(await self._stub.GetServerInfo(pb.GetServerInfoRequest()))

    async def upload(self, file: LocalFile) -> MediaId:
        """Make sure that the server has the file. Queries do this for themselves."""
        with wire.calling(self.address):
            return await self._uploads.ensure(file, recheck=True)

    async def plan(self, video: Video) -> FramePlan:
        """The frames that the model would see."""

        async def send(media: wire.Media) -> FramePlan:
            request = pb.PlanFramesRequest(video=wire.encode_video(video, media))
            return wire.decode_plan((await self._stub.PlanFrames(request)).plan)

        return await self._with_media([video.source], send)

    async def preview(
        self, source: Source, frame_indices: Sequence[int], max_side: int = 192
    ) -> list[bytes]:
        """Up to 64 of a video's frames, as small JPEG files."""

        async def send(media: wire.Media) -> list[bytes]:
            request = wire.encode_preview(media[source], frame_indices, max_side)
            return list((await self._stub.PreviewFrames(request)).pictures)

        return await self._with_media([source], send)

    async def transcribe(self, source: Source) -> Transcript:
        """What the server's speech model hears in a video, with times."""

        async def send(media: wire.Media) -> Transcript:
            request = pb.TranscribeRequest(media=media[source])
            return wire.decode_transcript(await self._stub.Transcribe(request))

        return await self._with_media([source], send)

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

        async def send(
            media: wire.Media,
        ) -> tuple[pb.GenerateResponse, AsyncGenerator[pb.GenerateResponse, None]]:
            responses = self._responses(wire.encode_query(query, media))
            return await anext(responses), responses

        response, responses = await self._with_media(_sources(query), send)
        async with aclosing(responses):
            while not response.HasField("answer"):
                yield response.text
                response = await anext(responses)
            await anext(responses, None)  # Lets the call end as a success, not as cancelled.
        yield wire.decode_answer(response.answer)

    async def _responses(self, query: pb.Query) -> AsyncGenerator[pb.GenerateResponse, None]:
        call = self._stub.Generate(pb.GenerateRequest(query=query))
        try:
            with wire.calling(self.address):
                async for response in call:
                    yield response
        finally:
            call.cancel()

    @contextmanager
    def batch(self) -> Iterator[Callable[[Query], Awaitable[Answer]]]:
        """A function like `generate` whose concurrent calls share one evaluation stream."""

        stream = EvaluationStream(self._stub, self.address)

        async def send(query: pb.Query) -> Answer:
            nonlocal stream
            if (ended := stream).has_ended and self._reconnection.seconds:
                await self._reconnection.wait()
                if stream is ended:
                    ended.close()
                    stream = EvaluationStream(self._stub, self.address)
            return await stream.answer(query)

        async def answer(query: Query) -> Answer:
            return await self._with_media(
                _sources(query), lambda media: send(wire.encode_query(query, media))
            )

        try:
            yield answer
        finally:
            stream.close()

    async def evaluate(
        self, queries: Iterable[Query], concurrency: int = 64
    ) -> AsyncGenerator[Result, None]:
        """Yield each query's result as it finishes. Losing the server, or a bad token, raises."""
        if concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, not {concurrency}")
        running: set[asyncio.Task[Result]] = set()
        with self.batch() as answer:
            waiting = (partial(_result, n, answer, query) for n, query in enumerate(queries))
            try:
                while True:
                    starting = islice(waiting, concurrency - len(running))
                    running.update(asyncio.create_task(start()) for start in starting)
                    if not running:
                        return
                    done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    for task in done:
                        running.remove(task)
                        yield task.result()
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    async def _with_media(
        self, sources: list[Source], send: Callable[[wire.Media], Awaitable[T]]
    ) -> T:
        await self._reconnection.meet()
        has_files = not all(isinstance(source, MediaId | ServerPath) for source in sources)
        recheck, losses, resends = False, 0, 0
        while True:
            try:
                with wire.calling(self.address):
                    return await send({each: await self._media(each, recheck) for each in sources})
            except ServerGone:
                raise
            except RequestError as error:
                if (
                    error.code == "UNAVAILABLE"
                    and self._reconnection.seconds
                    and losses < _MOST_LOSSES
                ):
                    losses += 1
                    await self._reconnection.wait()
                elif error.code == "NOT_FOUND" and has_files and resends < _MOST_RESENDS:
                    resends += 1
                else:
                    raise
                recheck = True

    async def _media(self, source: Source, recheck: bool) -> pb.Media:
        if isinstance(source, ServerPath):
            return pb.Media(path=source.path)
        if not isinstance(source, MediaId):
            source = await self._uploads.ensure(source, recheck)
        return pb.Media(id=source.id)


def _sources(query: Query) -> list[Source]:
    parts = (part for message in query.messages for part in message.parts)
    return [part.source for part in parts if isinstance(part, Image | Video)]


async def _result(index: int, answer: Callable[[Query], Awaitable[Answer]], query: Query) -> Result:
    try:
        return Result(index, answer=await answer(query))
    except RequestError as error:
        if error.ends_run:
            raise
        return Result(index, error=error)
