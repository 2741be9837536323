"""Reads media through the worker pools: indexes, frames in order, and images."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from telecine_server import limits, metrics
from telecine_server.decode.decoder import REFERENCE, Frame, decoder_class
from telecine_server.decode.index import FrameIndex, Run, Track
from telecine_server.decode.pool import Message, WorkerPool
from telecine_server.errors import InvalidRequest
from telecine_server.timing import Stopwatch

IMAGE_DECODER = "pillow"


class _Started(NamedTuple):
    run: Run
    frames: "asyncio.Queue[Frame | Exception | None]"
    task: asyncio.Task[None]


class MediaReader:
    def __init__(self, pools: dict[str, WorkerPool], video_decoders: list[str]) -> None:
        self._pools = pools
        self.video_decoders = video_decoders

    def decoders_for(self, track: Track) -> list[str]:
        """The decoders that accept the track, preferred first."""
        refusals = {name: decoder_class(name).refusal(track) for name in self.video_decoders}
        if all(refusals.values()):
            raise InvalidRequest("; ".join(f"{name} {why}" for name, why in refusals.items()))
        return [name for name, refusal in refusals.items() if not refusal]

    async def index(self, path: Path) -> FrameIndex:
        result, pts = await self._one_array("probe_video", path)
        return FrameIndex(Track(**result["track"]), pts, np.array(result["keyframes"], np.int64))

    async def image_size(self, path: Path) -> tuple[int, int]:
        result = await self._pools[REFERENCE].run({"job": "probe_image", "path": str(path)})
        width, height = result["size"]
        return width, height

    async def image(self, path: Path, stopwatch: Stopwatch) -> AsyncGenerator[Frame, None]:
        """Yield the image, as a video of one frame."""
        result, pixels = await self._one_array("decode_image", path)
        stopwatch.add("decode", result["seconds"])
        metrics.DECODES.labels(IMAGE_DECODER).inc()
        yield pixels

    async def _one_array(self, job: str, path: Path) -> tuple[Message, Any]:
        arrays = asyncio.Queue[Any]()
        result = await self._pools[REFERENCE].run({"job": job, "path": str(path)}, arrays.put)
        return result, arrays.get_nowait()

    async def frames(
        self,
        path: Path,
        index: FrameIndex,
        indices: Sequence[int],
        decoder: str,
        stopwatch: Stopwatch,
    ) -> AsyncGenerator[Frame, None]:
        """Yield the frames at ascending, distinct indices, decoding a bounded way ahead."""
        pool, track = self._pools[decoder], index.track
        read_ahead = max(limits.READ_AHEAD_BYTES // (3 * track.width * track.height), 2)
        job = {"job": "decode_run", "path": str(path), "track": asdict(track)}
        # Queueing no more runs than the pool can take lets other videos' work in between.
        turns = asyncio.Semaphore(pool.size)

        async def decode(run: Run, frames: "asyncio.Queue[Frame | Exception | None]") -> None:
            try:
                async with turns:
                    result = await pool.run(job | {"run": asdict(run)}, frames.put)
            except Exception as error:
                await frames.put(error)
                return
            stopwatch.add("decode", result["seconds"])
            metrics.FRAMES_DECODED.labels(decoder).inc(result["frames_decoded"])
            metrics.FRAMES_USED.labels(decoder).inc(len(run.indices))
            await frames.put(None)

        waiting, started, ahead = deque(index.runs(indices)), deque[_Started](), 0
        try:
            while waiting or started:
                while waiting and (not started or ahead + len(waiting[0].indices) <= read_ahead):
                    run = waiting.popleft()
                    queue: asyncio.Queue[Frame | Exception | None] = asyncio.Queue(read_ahead)
                    started.append(_Started(run, queue, asyncio.create_task(decode(run, queue))))
                    ahead += len(run.indices)
                while (frame := await started[0].frames.get()) is not None:
                    if isinstance(frame, Exception):
                        raise frame
                    yield frame
                ahead -= len(started.popleft().run.indices)
            metrics.DECODES.labels(decoder).inc()
        finally:
            for unfinished in started:
                unfinished.task.cancel()
            await asyncio.gather(*(each.task for each in started), return_exceptions=True)
