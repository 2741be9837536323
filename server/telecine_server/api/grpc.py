"""The gRPC InferenceService. Each method converts its messages, and hands over the work."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import asdict

from telecine_media.export import thumbnails
from telecine_media.turns import CALLER
from telecine_proto import pb, rpc
from telecine_server.api.evaluation_stream import EvaluationStream
from telecine_server.api.protobuf import (
    decode_request,
    decode_source,
    decode_video,
    encode_frame_plan,
    encode_result,
    encode_server_info,
)
from telecine_server.api.status import Context, call, send
from telecine_server.assembly import Components
from telecine_server.core import Delta, UploadChunk


class InferenceService(rpc.InferenceServiceServicer):
    """Serves the calls that the .proto documents."""

    def __init__(self, components: Components) -> None:
        self._info = encode_server_info(components.info)
        self._scheduler, self._pipeline = components.scheduler, components.pipeline
        self._store, self._reader = components.store, components.reader
        self._transcripts = components.transcripts

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Context
    ) -> pb.GetServerInfoResponse:
        async with call("GetServerInfo", context):
            return self._info

    async def FindMedia(
        self, request: pb.FindMediaRequest, context: Context
    ) -> pb.FindMediaResponse:
        async with call("FindMedia", context):
            found = await self._store.has(request.media_id, request.path, request.size)
            return pb.FindMediaResponse(found=found)

    async def LocateMedia(
        self, request: pb.LocateMediaRequest, context: Context
    ) -> pb.LocateMediaResponse:
        async with call("LocateMedia", context):
            return pb.LocateMediaResponse(media_ids=await self._store.locate(request.media_ids))

    async def UploadMedia(
        self, request_iterator: AsyncIterator[pb.UploadMediaRequest], context: Context
    ) -> pb.UploadMediaResponse:
        async def read_chunks() -> AsyncGenerator[UploadChunk, None]:
            async for request in request_iterator:
                yield UploadChunk(request.chunk, request.size)

        async with call("UploadMedia", context), aclosing(read_chunks()) as chunks:
            return pb.UploadMediaResponse(media_id=await self._store.upload(chunks))

    async def PlanFrames(
        self, request: pb.PlanFramesRequest, context: Context
    ) -> pb.PlanFramesResponse:
        async with call("PlanFrames", context):
            plan = await self._pipeline.plan_frames(decode_video(request.video))
            return pb.PlanFramesResponse(plan=encode_frame_plan(plan))

    async def PreviewFrames(
        self, request: pb.PreviewFramesRequest, context: Context
    ) -> pb.PreviewFramesResponse:
        async with (
            call("PreviewFrames", context),
            self._store.open(decode_source(request.media)) as file,
            self._scheduler.reserve_preview_slot(),
        ):
            indices, max_side = request.frame_indices, request.max_side
            images = await file.if_unchanged(thumbnails(self._reader, file.path, indices, max_side))
            return pb.PreviewFramesResponse(pictures=images)

    async def Transcribe(
        self, request: pb.TranscribeRequest, context: Context
    ) -> pb.TranscribeResponse:
        async with (
            call("Transcribe", context),
            self._store.open(decode_source(request.media)) as file,
        ):
            return pb.TranscribeResponse(**asdict(await self._transcripts.get(file)))

    # The streaming methods write their responses, and do not yield them. When a call is cancelled,
    # gRPC leaves a generator suspended, which would leave its work running.

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            call("Generate", context),
            aclosing(self._pipeline.stream(decode_request(request.query))) as events,
        ):
            async for event in events:
                if isinstance(event, Delta):
                    await send(context, pb.GenerateResponse(text=event.text))
                else:
                    await send(context, pb.GenerateResponse(answer=encode_result(event)))

    async def Evaluate(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.EvaluateRequest], context: Context
    ) -> None:
        CALLER.set(context.peer())
        stream = EvaluationStream(self._pipeline, self._scheduler.stream_slots(), context)
        await stream.serve(request_iterator)
