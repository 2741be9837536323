"""The calls to one server, with the uploads that they need."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from telecine._transport import wire
from telecine._transport.channel import Credentials, make_stub, open_channel
from telecine._transport.evaluation_stream import EvaluationStream
from telecine._transport.local_files import LocalFiles
from telecine._transport.uploads import Uploads
from telecine.errors import RequestError, Unreached
from telecine.types import (
    Answer,
    FramePlan,
    LocalFile,
    MediaId,
    Query,
    ServerInfo,
    ServerPath,
    Source,
    Transcript,
    Video,
)
from telecine_proto import pb

T = TypeVar("T")
Responses = AsyncGenerator[pb.GenerateResponse, None]

_MOST_RESENDS = 2  # Of an upload that the server has dropped to stay within its budget.


class Links:
    """One link for each address. They share what is known of the user's files."""

    def __init__(self, credentials: Credentials, timeout: float | None = None) -> None:
        self.credentials, self.timeout, self.files = credentials, timeout, LocalFiles()
        # A replica that lacks one of these is sent it, as if the query had named the file.
        self.uploaded: dict[Source, LocalFile] = {}
        self._open: dict[str, Link] = {}

    def to(self, address: str, named: str) -> "Link":
        if address not in self._open:
            self._open[address] = Link(address, named, self)
        return self._open[address]

    async def aclose(self) -> None:
        for link in self._open.values():
            await link.channel.close()


class Link:
    def __init__(self, address: str, named: str, shared: Links) -> None:
        self.address, self._shared = address, shared
        self.channel = open_channel(address, shared.credentials, named)
        self._stub = make_stub(self.channel, shared.credentials, shared.timeout)
        self._uploads = Uploads(self._stub)
        self._known: ServerInfo | None = None

    async def info(self) -> ServerInfo:
        self._known = await self._ask_info()
        return self._known

    async def _ask_info(self) -> ServerInfo:
        with wire.calling(self.address):
            return wire.decode_info(await self._stub.GetServerInfo(pb.GetServerInfoRequest()))

    async def locate(self, media_ids: Sequence[str]) -> set[str]:
        with wire.calling(self.address):
            found = await self._stub.LocateMedia(pb.LocateMediaRequest(media_ids=media_ids))
        return set(found.media_ids)

    async def upload(self, file: LocalFile) -> MediaId:
        with wire.calling(self.address):
            return MediaId((await self._media(file, recheck=True)).id)

    async def plan(self, video: Video) -> FramePlan:
        async def send(media: wire.Media) -> FramePlan:
            request = pb.PlanFramesRequest(video=wire.encode_video(video, media))
            return wire.decode_plan((await self._stub.PlanFrames(request)).plan)

        return await self._with_media([video.source], send)

    async def preview(
        self, source: Source, frame_indices: Sequence[int], max_side: int
    ) -> list[bytes]:
        async def send(media: wire.Media) -> list[bytes]:
            request = wire.encode_preview(media[source], frame_indices, max_side)
            return list((await self._stub.PreviewFrames(request)).pictures)

        return await self._with_media([source], send)

    async def transcribe(self, source: Source) -> Transcript:
        async def send(media: wire.Media) -> Transcript:
            request = pb.TranscribeRequest(media=media[source])
            return wire.decode_transcript(await self._stub.Transcribe(request))

        return await self._with_media([source], send)

    async def begin(self, query: Query) -> tuple[pb.GenerateResponse, Responses]:
        """The first response and the rest. Until the first, a query can be sent again."""

        async def send(media: wire.Media) -> tuple[pb.GenerateResponse, Responses]:
            responses = self._responses(wire.encode_query(query, media))
            return await anext(responses), responses

        return await self._with_media(query.sources, send)

    async def _responses(self, query: pb.Query) -> Responses:
        call = self._stub.Generate(pb.GenerateRequest(query=query))
        try:
            with wire.calling(self.address):
                async for response in call:
                    yield response
        finally:
            call.cancel()

    @contextmanager
    def batch(self) -> Iterator[Callable[[Query], Awaitable[Answer]]]:
        """A function whose concurrent calls share one evaluation stream."""
        stream: EvaluationStream | None = None

        async def send(query: pb.Query) -> Answer:
            nonlocal stream
            if (ended := stream) and ended.has_ended:
                # With no query on it, nothing else has noticed that the server went away.
                if self._known and self._known.difference(await self._ask_info()):
                    raise Unreached("UNAVAILABLE", f"the server at {self.address} has changed")
                ended.close()
                stream = None if stream is ended else stream
            stream = stream or EvaluationStream(self._stub, self.address)
            return await stream.answer(query)

        async def answer(query: Query) -> Answer:
            return await self._with_media(
                query.sources, lambda media: send(wire.encode_query(query, media))
            )

        try:
            yield answer
        finally:
            if stream:
                stream.close()

    async def _with_media(
        self, sources: list[Source], send: Callable[[wire.Media], Awaitable[T]]
    ) -> T:
        given, resends = dict(zip(sources, sources, strict=True)), 0
        while True:
            try:
                with wire.calling(self.address):
                    return await send(
                        {name: await self._media(each, resends > 0) for name, each in given.items()}
                    )
            except RequestError as error:
                given = {name: self._shared.uploaded.get(name, name) for name in sources}
                has_files = not all(isinstance(s, MediaId | ServerPath) for s in given.values())
                if not (error.code == "NOT_FOUND" and has_files and resends < _MOST_RESENDS):
                    raise
                resends += 1

    async def _media(self, source: Source, recheck: bool) -> pb.Media:
        if isinstance(source, ServerPath):
            return pb.Media(path=source.path)
        if isinstance(source, MediaId):
            return pb.Media(id=source.id)
        local = await self._shared.files.hashed(source)
        await self._uploads.ensure(local, recheck)
        return pb.Media(id=local.id)
