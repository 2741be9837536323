"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from functools import partial
from itertools import islice
from typing import Self, TypeVar

import grpc

from telecine import wire
from telecine.answer import Answer, FramePlan, Result, ServerInfo, Transcript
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
from telecine.uploads import Uploads
from telecine_proto import pb, rpc

T = TypeVar("T")

_CHANNEL_OPTIONS = [
    # Without this, a proxy set for the web would also get the calls to a server on this host.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
]


class AsyncClient:
    """A connection to one server. Make and use it within one event loop.

    A request that fails raises RequestError. Cancelling one frees its work on the server.
    """

    def __init__(self, address: str = DEFAULT_SERVER) -> None:
        self.address = address
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = rpc.InferenceServiceStub(self._channel)
        self._uploads = Uploads(self._stub)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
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

        async def answer(query: Query) -> Answer:
            return await self._with_media(
                _sources(query), lambda media: stream.answer(wire.encode_query(query, media))
            )

        with closing(stream):
            yield answer

    async def evaluate(
        self, queries: Iterable[Query], concurrency: int = 64
    ) -> AsyncGenerator[Result, None]:
        """Yield each query's result as it finishes. Only losing the server raises."""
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
        async def attempt(recheck: bool) -> T:
            with wire.calling(self.address):
                return await send({each: await self._media(each, recheck) for each in sources})

        try:
            return await attempt(recheck=False)
        except RequestError as error:
            if error.code != "NOT_FOUND" or all(
                isinstance(s, MediaId | ServerPath) for s in sources
            ):
                raise
        # The server has dropped an upload to stay within its budget, or was restarted.
        return await attempt(recheck=True)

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
        if error.code == "UNAVAILABLE":
            raise
        return Result(index, error=error)
