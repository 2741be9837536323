"""One reading of a video: its runs spread over the workers, and its frames put back in order."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from telecine_server import limits, metrics
from telecine_server.decode.decoder import Frame, decoder_class
from telecine_server.decode.index import FrameIndex
from telecine_server.decode.pool import Receiver, WorkerPool
from telecine_server.errors import ServerError

log = logging.getLogger(__name__)

_WORKERS_PER_BUDGET = 8

# A job's frames, and then None or the error that ended it.
_Frames: TypeAlias = "asyncio.Queue[Frame | Exception | None]"


@dataclass(frozen=True)
class Route:
    """How one video is decoded."""

    decoders: Sequence[str]  # They share its runs, and the first is preferred.
    planes: bool  # Whether the frames come as planes, and not as RGB.
    colour: str  # Names whatever converts to RGB, since converters round differently.


class _Job(NamedTuple):
    size: int
    frames: _Frames
    task: asyncio.Task[None]


class VideoRead:
    """Iterate over it once. It decodes a bounded way ahead, and closing the iterator stops it."""

    def __init__(
        self, pool: WorkerPool, path: Path, index: FrameIndex, indices: Sequence[int], route: Route
    ) -> None:
        self._pool, self._path, self._index, self._route = pool, path, index, route
        self._indices = indices
        self._decoders = route.decoders
        self._ran: set[str] = set()
        self.seconds = 0.0  # Summed over the workers.
        self.for_model = True  # The metrics count only the decoding that answers need.
        self._workers = sum(pool.sizes[name] for name in route.decoders)
        # Queueing no more jobs than the workers can take lets other videos' jobs in between.
        self._turns = asyncio.Semaphore(self._workers)

    @property
    def decoder(self) -> str:
        """Those that ran, such as "nvdec+pyav"."""
        return "+".join(sorted(self._ran))

    async def __aiter__(self) -> AsyncGenerator[Frame, None]:
        track, runs = self._index.track, self._index.runs(self._indices)
        frame_bytes = track.width * track.height * (1.5 if self._route.planes else 3)
        budget = limits.READ_AHEAD_BYTES * max(self._workers / _WORKERS_PER_BUDGET, 1)
        read_ahead = max(int(budget / frame_bytes), 2)
        batch = decoder_class(self._decoders[0]).runs_per_job
        waiting = deque(
            [frame for run in runs[at : at + batch] for frame in run.indices]
            for at in range(0, len(runs), batch)
        )
        started, ahead = deque[_Job](), 0
        try:
            while waiting or started:
                while waiting and (not started or ahead + len(waiting[0]) <= read_ahead):
                    indices = waiting.popleft()
                    frames: _Frames = asyncio.Queue(read_ahead + 1)
                    task = asyncio.create_task(self._fill(frames, indices))
                    started.append(_Job(len(indices), frames, task))
                    ahead += len(indices)
                while (frame := await started[0].frames.get()) is not None:
                    if isinstance(frame, Exception):
                        raise frame
                    yield frame
                ahead -= started.popleft().size
            if self.for_model:
                metrics.DECODES.labels(self.decoder).inc()
        finally:
            for job in started:
                job.task.cancel()
            await asyncio.gather(*(job.task for job in started), return_exceptions=True)

    async def _fill(self, frames: _Frames, indices: list[int]) -> None:
        remaining = deque(indices)

        async def receive(frame: Frame) -> None:
            remaining.popleft()
            await frames.put(frame)

        try:
            async with self._turns:
                decoders = self._decoders
                try:
                    await self._decode(decoders, remaining, receive)
                except ServerError as error:
                    if len(decoders) == 1:
                        raise
                    log.warning("%s takes over %s: %s", decoders[-1], self._path.name, error)
                    self._decoders = decoders[-1:]
                    await self._decode(self._decoders, remaining, receive)
        except Exception as error:
            await frames.put(error)
        else:
            await frames.put(None)

    async def _decode(
        self, decoders: Sequence[str], remaining: deque[int], receive: Receiver
    ) -> None:
        indices = list(remaining)
        job = {
            "job": "decode_runs",
            "path": str(self._path),
            "track": asdict(self._index.track),
            "runs": [asdict(run) for run in self._index.runs(indices)],
            "planes": self._route.planes,
        }
        result = await self._pool.run(decoders, job, receive)
        if remaining:
            raise ServerError(f"{result['decoder']} did not give frame {remaining[0]}")
        self._ran.add(result["decoder"])
        self.seconds += result["seconds"]
        if self.for_model:
            metrics.FRAMES_DECODED.labels(result["decoder"]).inc(result["frames_decoded"])
            metrics.FRAMES_USED.labels(result["decoder"]).inc(len(indices))
