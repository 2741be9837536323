"""Reads videos, images and audio in worker processes. Start with `open_reader`."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from telecine_media import limits
from telecine_media._video_read import DecodePlan, VideoRead
from telecine_media.backends.base import AUTO, DECODERS, REFERENCE, decoder_class
from telecine_media.backends.pyav.write import write_video
from telecine_media.errors import CannotStart, InvalidRequest, UserFacingError, first_line
from telecine_media.frame import Frame, host_rgb
from telecine_media.host import usable_cores
from telecine_media.index import FrameIndex, Track
from telecine_media.limits import DeviceBudget
from telecine_media.observer import DecodeObserver
from telecine_media.workers.pool import WorkerPool
from telecine_media.workers.process import Message
from telecine_media.workers.scheduler import Job

__all__ = ["IMAGE_DECODER", "DecodePlan", "MediaReader", "VideoRead", "open_reader"]

log = logging.getLogger(__name__)

IMAGE_DECODER = "pillow"

# Colour converters round differently. A wrong frame or matrix is off by far more.
_TOLERATED_LEVELS = 6
# The first frame, others after a gap, a second keyframe and the last frame.
_CHECKED_FRAMES = [0, 3, 4, 6, 11]
_CHECKED_SIZE = 184, 256  # As with 1080p, the coded picture is taller than the shown one.


class MediaReader:
    """Indexes and decodes media files on a pool of workers, for any number of callers at once."""

    def __init__(self, pool: WorkerPool, video_decoders: list[str], want_planes: bool) -> None:
        self.pool = pool
        self.video_decoders = video_decoders
        self._want_planes = want_planes

    async def index(self, path: Path) -> FrameIndex:
        """Returns the video's track, frame times and keyframes."""
        result, pts = await self._fetch_array("probe_video", path)
        return FrameIndex(Track(**result["track"]), pts, np.array(result["keyframes"], np.int64))

    def plan_decode(self, track: Track) -> DecodePlan:
        """Chooses the decoders for a track, and the form that its frames will take."""
        reasons = {
            name: decoder_class(name).why_unsupported(track, self.pool.gpus[name])
            for name in self.video_decoders
        }
        names = [name for name, reason in reasons.items() if not reason]
        if not names:
            raise InvalidRequest("; ".join(f"{name} {why}" for name, why in reasons.items()))
        # Two decoders share a video only if it has runs, and if neither would hide damage in one.
        if not track.seekable or decoder_class(names[0]).conceals_damage(track):
            names = names[-1:]
        name, decoder = names[0], decoder_class(names[0])
        if not self.pool.gpus[name]:
            planes = self._want_planes and track.is_420 and decoder.gives_planes
            return DecodePlan(names, planes, colour="planes" if planes else f"{name}-cpu")
        if decoder.gpu_layout == "ycbcr":  # Its chroma is interpolated, unlike the reference's.
            return DecodePlan(names, planes=True, colour=f"{name}-planes")
        return DecodePlan(names, planes=True, colour="planes", fallback=REFERENCE)

    def frames(
        self,
        path: Path,
        index: FrameIndex,
        indices: Sequence[int],
        plan: DecodePlan | None = None,
        *,
        counted: bool = True,
    ) -> VideoRead:
        """Returns an iterable of the frames at ascending, distinct indices.

        With `counted` false, the observer is not told of the frames, only of any failure.
        """
        plan = plan or self.plan_decode(index.track)
        return VideoRead(self.pool, path, index, indices, plan, counted)

    async def image_size(self, path: Path) -> tuple[int, int]:
        """Returns the image's upright width and height, without decoding it."""
        result = await self.pool.run(Job([REFERENCE]), {"job": "probe_image", "path": str(path)})
        width, height = result["size"]
        return width, height

    async def image(self, path: Path) -> tuple[Frame, float]:
        """Returns the image as upright RGB, and the seconds that decoding it took."""
        result, pixels = await self._fetch_array("decode_image", path)
        self.pool.observer.on_media_decoded(IMAGE_DECODER)
        return pixels, result["seconds"]

    async def audio(self, path: Path, target: Path) -> None:
        """Fills an empty file with the video's audio, in the format of `telecine_media.audio`."""
        message = {"job": "decode_audio", "path": str(path), "target": str(target)}
        await self.pool.run(Job([REFERENCE]), message)

    async def _fetch_array(self, job: str, path: Path) -> tuple[Message, Any]:
        arrays = asyncio.Queue[Any]()
        result = await self.pool.run(Job([REFERENCE]), {"job": job, "path": str(path)}, arrays.put)
        return result, arrays.get_nowait()


@asynccontextmanager
async def open_reader(
    decoder: str,
    want_planes: bool | None = None,
    pin_memory: bool = False,
    stall_timeout_s: float = limits.STALL_TIMEOUT_S,
    budget: DeviceBudget | None = limits.MAX_DEVICE_BUDGET,
    observer: DecodeObserver | None = None,
    cores: int | None = None,
    spare_workers: int = 0,
) -> AsyncIterator[MediaReader]:
    """Starts the decoders' workers, checks each against the reference, and stops them at the end.

    `decoder` is a decoder's name, or "auto" to leave out any that cannot run. `want_planes` asks
    for YCbCr planes in place of RGB; by default they come only with NVDEC. A worker that shows no
    progress for `stall_timeout_s` is killed. With no `budget`, nothing is decoded on the GPU.
    There is a CPU worker for each of `cores`, by default all, and up to `spare_workers` more for
    callers that have no job running.
    """
    if decoder != "auto" and decoder not in DECODERS:
        raise CannotStart(f"unknown decoder {decoder!r}: choose from auto, {', '.join(DECODERS)}")
    observer = observer or DecodeObserver()
    why_no_gpu = _why_not_on_gpu(want_planes, budget)
    budget = None if why_no_gpu else budget
    pool = WorkerPool(pin_memory, stall_timeout_s, budget, observer, cores or usable_cores())
    working = []
    try:
        await pool.start(REFERENCE, spare_workers)
        for name in AUTO if decoder == "auto" else [decoder]:
            missing = decoder_class(name).missing_from_host()
            if name == "nvdec" and not missing:
                missing = why_no_gpu
            try:
                if missing:
                    raise CannotStart(missing)
                if name != REFERENCE:
                    await pool.start(name)
                    await _self_test(pool, name)
                working.append(name)
            except Exception as error:  # torch and the driver fail in many ways of their own.
                if decoder != "auto":
                    raise CannotStart(f"decoder {name} cannot run: {first_line(error)}") from error
                level = logging.INFO if missing else logging.WARNING
                log.log(level, "decoder %s is left out: %s", name, first_line(error))
                await pool.stop(name)
        observer.on_ready(working)
        yield MediaReader(pool, working, want_planes or "nvdec" in working)
    finally:
        await pool.stop()


def _why_not_on_gpu(want_planes: bool | None, budget: DeviceBudget | None) -> str | None:
    if want_planes is False:
        return "the model is not on a GPU"
    if not budget or budget.worker < limits.MIN_DEVICE_BUDGET.worker:
        return "the model leaves no GPU memory for decoding"
    return None


async def _self_test(pool: WorkerPool, name: str) -> None:
    """Raises unless the decoder gives the reference's frames for a small generated video."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            await _compare_with_reference(pool, name, Path(folder, "bt709.mp4"), bt709=True)
        except InvalidRequest:
            if pool.gpus[name]:
                raise
            # A decoder on the CPU may refuse HD colours, but may not get them wrong.
            await _compare_with_reference(pool, name, Path(folder, "bt601.mp4"), bt709=False)


async def _compare_with_reference(pool: WorkerPool, name: str, path: Path, bt709: bool) -> None:
    y, x = np.indices(_CHECKED_SIZE) / 3
    images = (np.dstack([x + 12 * t, 240 - y - 9 * t, x + y]).astype(np.uint8) for t in range(12))
    codec = "libx264" if pool.gpus[name] else "libvpx-vp9"  # DALI's CPU back end needs VP9.
    options = {"g": "6"} | ({"sc_threshold": "0"} if pool.gpus[name] else {})
    await asyncio.to_thread(write_video, path, images, 12, codec, options=options, bt709=bt709)

    reader = MediaReader(pool, [name], want_planes=True)
    index = await reader.index(path)
    tested = replace(reader.plan_decode(index.track), fallback=None)
    reference = MediaReader(pool, [REFERENCE], tested.planes).plan_decode(index.track)

    async def read(plan: DecodePlan) -> NDArray[np.int64]:
        frames = reader.frames(path, index, _CHECKED_FRAMES, plan, counted=False)
        return np.array([host_rgb(frame, index.track) async for frame in frames], np.int64)

    # One read for each worker, so that all of them have set up their device.
    plans = [reference] + [tested] * pool.sizes[name]
    frames = []
    for result in await asyncio.gather(*map(read, plans), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        frames.append(result)
    difference = np.abs(np.array(frames) - frames[0]).max()
    if difference > (0 if tested.colour == "planes" else _TOLERATED_LEVELS):
        raise UserFacingError(f"its frames differ from {REFERENCE}'s by up to {difference} levels")
