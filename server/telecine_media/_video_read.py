"""Reads one video: spreads its runs over the workers, and puts its frames back in order."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from telecine_media import limits
from telecine_media.backends.base import NeedsRestart, decoder_class
from telecine_media.errors import UserFacingError
from telecine_media.frame import Frame
from telecine_media.index import FrameIndex, Run
from telecine_media.workers.pool import WorkerPool
from telecine_media.workers.process import Receiver
from telecine_media.workers.scheduler import Job

log = logging.getLogger(__name__)

_WORKERS_PER_BUDGET = 8  # The read-ahead budget grows in proportion beyond this many workers.

# A job's frames, and then None or the error that ended it.
type _Frames = asyncio.Queue[Frame | Exception | None]


@dataclass(frozen=True)
class DecodePlan:
    """How one video is decoded."""

    decoders: Sequence[str]  # They share its runs, according to their speed.
    planes: bool  # Whether the frames come as planes, and not as RGB.
    colour: str  # Names whatever converts to RGB, since converters round differently.
    fallback: str | None = None  # Gives the same frames, and takes over when another fails.


class _Batch(NamedTuple):
    """Runs that are being decoded as one job."""

    size: int  # In wanted frames.
    frames: _Frames
    task: asyncio.Task[None]


class VideoRead:
    """An async iterable of one video's wanted frames, to be iterated once.

    It decodes a bounded way ahead of its consumer, and closing the iterator stops it.
    """

    def __init__(
        self,
        pool: WorkerPool,
        path: Path,
        index: FrameIndex,
        indices: Sequence[int],
        plan: DecodePlan,
        counted: bool,
    ) -> None:
        self._pool, self._path, self._index, self._plan = pool, path, index, plan
        self._indices = indices
        self._decoders = plan.decoders
        self._ran: set[str] = set()
        self.seconds = 0.0  # Summed over the workers.
        self._counted = counted
        self._workers = sum(pool.sizes[name] for name in plan.decoders)
        # A worker that finishes finds this video's next job waiting, ahead of later videos'.
        self._job_slots = asyncio.Semaphore(2 * self._workers)

    @property
    def decoder(self) -> str:
        """The decoders that ran, such as "nvdec+pyav"."""
        return "+".join(sorted(self._ran))

    async def __aiter__(self) -> AsyncGenerator[Frame, None]:
        track, runs = self._index.track, self._index.runs(self._indices)
        frame_bytes = track.width * track.height * (1.5 if self._plan.colour == "planes" else 3)
        budget = limits.READ_AHEAD_BYTES * max(self._workers / _WORKERS_PER_BUDGET, 1)
        read_ahead = max(int(budget / frame_bytes), 2)
        first = self._decoders[0]
        per_job = 1 if self._pool.gpus[first] else decoder_class(first).runs_per_job
        waiting = deque(
            [frame for run in runs[at : at + per_job] for frame in run.indices]
            for at in range(0, len(runs), per_job)
        )
        started, ahead = deque[_Batch](), 0
        try:
            while waiting or started:
                while waiting and (not started or ahead + len(waiting[0]) <= read_ahead):
                    indices = waiting.popleft()
                    frames: _Frames = asyncio.Queue(read_ahead + 1)
                    task = asyncio.create_task(self._fill(frames, indices))
                    started.append(_Batch(len(indices), frames, task))
                    ahead += len(indices)
                while (frame := await started[0].frames.get()) is not None:
                    if isinstance(frame, Exception):
                        raise frame
                    yield frame
                ahead -= started.popleft().size
            if self._counted:
                self._pool.observer.on_media_decoded(self.decoder)
        finally:
            for batch in started:
                batch.task.cancel()
            await asyncio.gather(*(batch.task for batch in started), return_exceptions=True)

    async def _fill(self, frames: _Frames, indices: list[int]) -> None:
        remaining = deque(indices)

        async def receive(frame: Frame) -> None:
            remaining.popleft()
            await frames.put(frame)

        try:
            async with self._job_slots:
                while remaining:
                    await self._attempt(remaining, receive)
        except Exception as error:
            await frames.put(error)
        else:
            await frames.put(None)

    async def _attempt(self, remaining: deque[int], receive: Receiver) -> None:
        """Decodes the frames, or returns with some left if a second attempt can get them."""
        runs = self._index.runs(list(remaining))
        job, fallback = self._describe_job(runs), self._plan.fallback
        message = {
            "job": "decode_runs",
            "path": str(self._path),
            "track": asdict(self._index.track),
            "runs": [asdict(run) for run in runs],
            "planes": self._plan.planes,
        }
        wanted = len(remaining)
        try:
            result = await self._pool.run(job, message, receive)
            if remaining:
                raise UserFacingError(f"{job.decoder} did not give frame {remaining[0]}")
        except NeedsRestart:
            return
        except UserFacingError as error:
            if not fallback or not job.decoder or job.decoder == fallback:
                raise
            if self._decoders != [fallback]:
                self._decoders = [fallback]
                log.warning("%s takes over %s: %s", fallback, self._path.name, error)
                self._pool.observer.on_fallback(job.decoder)
            return
        finally:
            if job.decoder and len(remaining) < wanted:
                self._ran.add(job.decoder)
        self.seconds += result["seconds"]
        if self._counted:
            assert job.decoder
            self._pool.observer.on_frames_decoded(job.decoder, result["frames_decoded"], wanted)

    def _describe_job(self, runs: Sequence[Run]) -> Job:
        track = self._index.track
        pixels = track.width * track.height
        return Job(
            self._decoders,
            self._plan.fallback,
            kind=(track.codec, pixels.bit_length()),
            work=pixels * sum(map(self._index.span, runs)),
            device_bytes=decoder_class(self._decoders[0]).device_bytes(track),
        )
