"""Replicas that speak the real protocol and answer at once, so that only the client is timed."""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from typing import Any

import grpc

from telecine_proto import pb, rpc

FRAMES = 64
_PLAN = pb.FramePlan(
    frame_indices=range(0, 400 * FRAMES, 400), timestamps=[n * 13.35 for n in range(FRAMES)]
)
_STAGES = "plan", "wait", "cache", "decode", "pixels", "encode", "prefill", "generate"
_ANSWER = pb.Answer(
    text="The answer is A. Judgement: Yes",
    finish_reason=pb.FINISH_REASON_STOP,
    receipt=pb.Receipt(
        media=[pb.MediaReceipt(media_id="0" * 64, plan=_PLAN, visual_cache=pb.VISUAL_CACHE_MISS)],
        stage_seconds=dict.fromkeys(_STAGES, 0.123),
    ),
)


class StandIn(rpc.InferenceServiceServicer):
    """It has every file, as a server does whose media root holds the data set."""

    def __init__(self, replicas: list[str]) -> None:
        self._info = pb.GetServerInfoResponse(model="stand-in", replicas=replicas)

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        return self._info

    async def LocateMedia(self, request: Any, context: Any) -> Any:
        return pb.LocateMediaResponse()

    async def FindMedia(self, request: Any, context: Any) -> Any:
        return pb.FindMediaResponse(found=True)

    async def Evaluate(self, requests: Any, context: Any) -> AsyncIterator[Any]:
        async for request in requests:
            yield pb.EvaluateResponse(id=request.id, answer=_ANSWER)


def _serve(count: int, pipe: Connection) -> None:
    async def listen(replicas: list[str]) -> tuple[grpc.aio.Server, str]:
        server = grpc.aio.server()
        rpc.add_InferenceServiceServicer_to_server(StandIn(replicas), server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return server, f"127.0.0.1:{port}"

    async def serve() -> None:
        replicas = [await listen([]) for _ in range(count)]
        front, address = await listen([address for _, address in replicas])
        pipe.send(address)
        await front.wait_for_termination()

    asyncio.run(serve())


def start_stand_ins(count: int) -> str:
    """In another process, which ends with this one. Returns the address that lists them."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    spawn.Process(target=_serve, args=(count, theirs), daemon=True).start()
    return str(ours.recv())
