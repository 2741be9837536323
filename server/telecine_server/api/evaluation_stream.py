"""One Evaluate call: many concurrent queries, each answered as it finishes."""

import asyncio
from collections.abc import AsyncIterator
from typing import cast

from telecine_proto import pb
from telecine_server.api.protobuf import decode_request, encode_result
from telecine_server.api.status import Context, Failure, send, tracked
from telecine_server.pipeline import Pipeline


class EvaluationStream:
    """A query keeps its slot until its result is written, which bounds a slow reader's cost."""

    def __init__(self, pipeline: Pipeline, slots: asyncio.Semaphore, context: Context) -> None:
        self._pipeline, self._slots, self._context = pipeline, slots, context
        self._writing = asyncio.Lock()
        # Those that may be cancelled, with their ids. Cancelling a write would end the stream.
        self._unanswered: dict[asyncio.Task[None], str] = {}

    async def serve(self, requests: AsyncIterator[pb.EvaluateRequest]) -> None:
        async with asyncio.TaskGroup() as responders:
            async for request in requests:
                if request.cancel:
                    self._cancel(request.id)
                else:
                    await self._slots.acquire()
                    self._start(request, responders)

    def _start(self, request: pb.EvaluateRequest, responders: asyncio.TaskGroup) -> None:
        task = responders.create_task(self._respond(request))
        self._unanswered[task] = request.id
        task.add_done_callback(self._release)

    def _cancel(self, query_id: str) -> None:
        for task, task_id in self._unanswered.items():
            if task_id == query_id and not task.cancelling():
                task.cancel()

    def _release(self, task: asyncio.Task[None]) -> None:
        self._unanswered.pop(task, None)
        self._slots.release()

    async def _respond(self, request: pb.EvaluateRequest) -> None:
        response = await self._evaluate(request)
        del self._unanswered[cast(asyncio.Task[None], asyncio.current_task())]
        async with self._writing:
            await send(self._context, response)

    async def _evaluate(self, request: pb.EvaluateRequest) -> pb.EvaluateResponse:
        try:
            with tracked("Evaluate"):
                result = await self._pipeline.generate(decode_request(request.query))
                return pb.EvaluateResponse(id=request.id, answer=encode_result(result))
        except Failure as failed:
            code, _ = failed.status.value
            failure = pb.Failure(code=code, message=failed.cause, request_id=failed.request_id)
            return pb.EvaluateResponse(id=request.id, failure=failure)
