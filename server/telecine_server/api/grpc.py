"""The InferenceService: each method hands over to the part that does its work."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict

import grpc

from telecine_media.export import Thumbnails
from telecine_proto import pb, rpc
from telecine_server import limits
from telecine_server.api.status import Context, call, counted, send
from telecine_server.asr.transcripts import Transcripts
from telecine_server.errors import UserFacingError
from telecine_server.inputs.media_store import MediaStore
from telecine_server.pipeline import Pipeline
from telecine_server.scheduler import CALLER


class Service(rpc.InferenceServiceServicer):
    def __init__(
        self,
        info: pb.GetServerInfoResponse,
        media: MediaStore,
        pipeline: Pipeline,
        transcripts: Transcripts,
        thumbnails: Thumbnails,
    ) -> None:
        self.info, self._media, self._pipeline = info, media, pipeline
        self._transcripts, self._thumbnails = transcripts, thumbnails

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Context
    ) -> pb.GetServerInfoResponse:
        async with call("GetServerInfo", context):
            return self.info

    async def FindMedia(
        self, request: pb.FindMediaRequest, context: Context
    ) -> pb.FindMediaResponse:
        async with call("FindMedia", context):
            found = await self._media.has(request.media_id, request.path, request.size)
            return pb.FindMediaResponse(found=found)

    async def LocateMedia(
        self, request: pb.LocateMediaRequest, context: Context
    ) -> pb.LocateMediaResponse:
        async with call("LocateMedia", context):
            return pb.LocateMediaResponse(media_ids=await self._media.among(request.media_ids))

    async def UploadMedia(
        self, request_iterator: AsyncIterator[pb.UploadMediaRequest], context: Context
    ) -> pb.UploadMediaResponse:
        async with call("UploadMedia", context):
            return pb.UploadMediaResponse(media_id=await self._media.upload(request_iterator))

    async def PlanFrames(
        self, request: pb.PlanFramesRequest, context: Context
    ) -> pb.PlanFramesResponse:
        async with call("PlanFrames", context):
            return pb.PlanFramesResponse(plan=await self._pipeline.plan_frames(request.video))

    async def PreviewFrames(
        self, request: pb.PreviewFramesRequest, context: Context
    ) -> pb.PreviewFramesResponse:
        async with call("PreviewFrames", context), self._media.open(request.media) as file:
            pictures = await self._thumbnails.make(
                file.path, request.frame_indices, request.max_side
            )
            return pb.PreviewFramesResponse(pictures=pictures)

    async def Transcribe(
        self, request: pb.TranscribeRequest, context: Context
    ) -> pb.TranscribeResponse:
        async with call("Transcribe", context), self._media.open(request.media) as file:
            return pb.TranscribeResponse(**asdict(await self._transcripts.get(file)))

    # The streaming methods write their responses. gRPC would leave a generator suspended when its
    # call is cancelled, and so its work running.

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            call("Generate", context),
            aclosing(self._pipeline.stream(request.query)) as events,
        ):
            async for event in events:
                if isinstance(event, str):
                    await send(context, pb.GenerateResponse(text=event))
                else:
                    await send(context, pb.GenerateResponse(answer=event))

    async def Evaluate(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.EvaluateRequest], context: Context
    ) -> None:
        CALLER.set(context.peer())
        # A query keeps its place until its result is written, which bounds a slow reader's cost.
        places, writing = asyncio.Semaphore(limits.QUERIES_PER_STREAM), asyncio.Lock()

        async def respond(request: pb.EvaluateRequest) -> None:
            response = await self._evaluate_one(request)
            async with writing:
                await send(context, response)
            places.release()

        async with asyncio.TaskGroup() as responders:
            async for request in request_iterator:
                await places.acquire()
                responders.create_task(respond(request))

    async def _evaluate_one(self, request: pb.EvaluateRequest) -> pb.EvaluateResponse:
        try:
            with counted("Evaluate"):
                answer = await self._pipeline.answer(request.query)
                return pb.EvaluateResponse(id=request.id, answer=answer)
        except UserFacingError as error:
            failure = pb.Failure(code=grpc.StatusCode[error.code].value[0], message=str(error))
            return pb.EvaluateResponse(id=request.id, failure=failure)
