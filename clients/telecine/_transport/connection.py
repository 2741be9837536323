"""The calls to one server, with the uploads that they need."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

from telecine._transport import wire
from telecine._transport.channel import Credentials, make_stub, open_channel
from telecine._transport.evaluation_stream import EvaluationStream
from telecine._transport.replicas import Answerer
from telecine._transport.uploads import FileHasher, Uploader
from telecine.errors import NotSentError, RequestError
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

Event = str | Answer
Events = AsyncGenerator[Event, None]

_MAX_REUPLOADS = 2  # A server may drop an upload to stay within its budget.


class ConnectionPool:
    """Holds one connection for each address, and what they all know of the user's files."""

    def __init__(self, credentials: Credentials, timeout: float | None = None) -> None:
        self.credentials = credentials
        self.timeout = timeout
        self.hasher = FileHasher()
        # The file behind each MediaId that `upload` gave, to send to a replica that lacks it.
        self.uploaded: dict[Source, LocalFile] = {}
        self._connections: dict[str, ServerConnection] = {}

    def connect(self, address: str, seed: str) -> "ServerConnection":
        if address not in self._connections:
            self._connections[address] = ServerConnection(address, seed, self)
        return self._connections[address]

    async def aclose(self) -> None:
        for connection in self._connections.values():
            await connection.channel.close()


class ServerConnection:
    """Makes the gRPC calls to one server, first uploading any local file that a call names."""

    def __init__(self, address: str, seed: str, pool: ConnectionPool) -> None:
        self.address = address
        self.channel = open_channel(address, pool.credentials, seed)
        self._pool = pool
        self._stub = make_stub(self.channel, pool.credentials, pool.timeout)
        self._uploader = Uploader(self._stub)
        self._last_info: ServerInfo | None = None

    async def info(self) -> ServerInfo:
        self._last_info = await self._fetch_info()
        return self._last_info

    async def locate(self, media_ids: Sequence[str]) -> set[str]:
        with wire.grpc_errors(self.address):
            found = await self._stub.LocateMedia(pb.LocateMediaRequest(media_ids=media_ids))
        return set(found.media_ids)

    async def upload(self, file: LocalFile) -> MediaId:
        with wire.grpc_errors(self.address):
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

    async def start_stream(self, query: Query) -> tuple[Event, Events]:
        """Returns the first event and the rest. A query can be retried only until the first."""

        async def send(media: wire.Media) -> tuple[Event, Events]:
            events = self._generate(self._encode(query, media))
            return await anext(events), events

        return await self._with_media(query.sources, send)

    @contextmanager
    def batch(self) -> Iterator[Answerer]:
        """Yields a function whose concurrent calls share one evaluation stream."""
        stream: EvaluationStream | None = None

        async def send(query: pb.Query) -> Answer:
            nonlocal stream
            if stream and stream.has_ended:
                ended = stream
                await self._check_unchanged()
                ended.close()
                if stream is ended:  # Another task may have replaced it meanwhile.
                    stream = None
            if stream is None:
                stream = EvaluationStream(self._stub, self.address)
            return await stream.answer(query)

        async def answer(query: Query) -> Answer:
            return await self._with_media(
                query.sources, lambda media: send(self._encode(query, media))
            )

        try:
            yield answer
        finally:
            if stream:
                stream.close()

    def _encode(self, query: Query, media: wire.Media) -> pb.Query:
        return wire.encode_query(query, media, self._pool.credentials.cache_salt or "")

    async def _fetch_info(self) -> ServerInfo:
        with wire.grpc_errors(self.address):
            return wire.decode_info(await self._stub.GetServerInfo(pb.GetServerInfoRequest()))

    async def _check_unchanged(self) -> None:
        """A server that restarts while its stream is idle fails no query, and may have changed."""
        if self._last_info and self._last_info.difference(await self._fetch_info()):
            raise NotSentError("UNAVAILABLE", f"the server at {self.address} has changed")

    async def _generate(self, query: pb.Query) -> Events:
        call = self._stub.Generate(pb.GenerateRequest(query=query))
        answer = None
        try:
            with wire.grpc_errors(self.address):
                async for response in call:
                    if response.HasField("answer"):
                        answer = response.answer
                    else:
                        yield response.text
        finally:
            call.cancel()
        if answer is None:
            raise RequestError("INTERNAL", f"the server at {self.address} gave no answer")
        # The answer comes after the call's end, so a caller that stops here cancels nothing.
        yield wire.decode_answer(answer)

    async def _with_media[T](
        self, sources: list[Source], send: Callable[[wire.Media], Awaitable[T]]
    ) -> T:
        """Uploads the sources and calls `send`, and repeats both if the server has lost a file."""
        files = {source: source for source in sources}
        reuploads = 0
        while True:
            try:
                with wire.grpc_errors(self.address):
                    media = {}
                    for source, file in files.items():
                        media[source] = await self._media(file, recheck=reuploads > 0)
                    return await send(media)
            except RequestError as error:
                if error.code != "NOT_FOUND" or reuploads == _MAX_REUPLOADS:
                    raise
                files = {source: self._pool.uploaded.get(source, source) for source in sources}
                if all(isinstance(file, MediaId | ServerPath) for file in files.values()):
                    raise
                reuploads += 1

    async def _media(self, source: Source, recheck: bool) -> pb.Media:
        if isinstance(source, ServerPath):
            return pb.Media(path=source.path)
        if isinstance(source, MediaId):
            return pb.Media(id=source.id)
        file = await self._pool.hasher.hash(source)
        await self._uploader.ensure(file, recheck)
        return pb.Media(id=file.id)
