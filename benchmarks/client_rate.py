"""The questions a second that one client process can drive, when the replicas take no time.

Stand-ins in another process speak the real protocol, and answer at once with a full receipt.
"""

import argparse
import asyncio
import json
import multiprocessing
import tempfile
import time
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc

from benchmarks.replicas import evaluate
from telecine import Client, Message, Query, Video
from telecine_proto import pb, rpc
from tests.support.questions import write_questions

_FRAMES = 64
_PLAN = pb.FramePlan(
    frame_indices=range(0, 400 * _FRAMES, 400), timestamps=[n * 13.35 for n in range(_FRAMES)]
)
_STAGES = "plan", "wait", "cache", "decode", "pixels", "encode", "prefill", "generate"
_ANSWER = pb.Answer(
    text="A",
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


def stand_in(count: int, pipe: Connection) -> None:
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


def through_python(address: str, videos: list[Path]) -> float:
    queries = [Query([Message([Video(v, _FRAMES), f"{n}?"])]) for v in videos for n in range(3)]
    with Client(address) as client:
        started = time.perf_counter()
        answered = sum(bool(result.answer) for result in client.evaluate(queries, 1024))
        return answered / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--videos", type=int, nargs="+", default=[900, 9000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    spawn.Process(target=stand_in, args=(args.replicas, theirs), daemon=True).start()
    address = ours.recv()
    for count in args.videos:
        with tempfile.TemporaryDirectory() as folder:
            videos = [Path(folder, f"{n}.mp4") for n in range(count)]
            for video in videos:
                video.write_text(video.name)
            table = write_questions(Path(folder, "questions.csv"), videos)
            runs = [evaluate(table, address, f"--frames={_FRAMES}") for _ in range(args.repeats)]
            rates = {
                "eval": sorted(round(run["questions_per_second"]) for run in runs),
                "python": sorted(round(through_python(address, videos)) for _ in runs),
            }
        print(json.dumps({"questions": 3 * count, "questions_per_second": rates, "target": 2000}))


if __name__ == "__main__":
    main()
