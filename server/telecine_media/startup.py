"""Starts the decoders that this host can run, each once it has matched the reference."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from telecine_media.backends.base import AUTO, DECODERS, REFERENCE, decoder_class
from telecine_media.backends.pyav.write import write_video
from telecine_media.device_budget import AMPLE, LEAST, DeviceBudget
from telecine_media.errors import CannotStart, InvalidRequest, UserFacingError, first_line
from telecine_media.limits import DECODER_SILENCE_SECONDS
from telecine_media.reader import MediaReader
from telecine_media.rgb import host_rgb
from telecine_media.workers.pool import WorkerPool
from telecine_server import metrics

log = logging.getLogger(__name__)

# Colour converters round differently. A wrong frame or matrix is off by far more.
_TOLERATED_LEVELS = 6
# The first frame, others after a gap, a second keyframe and the last frame.
_CHECKED_FRAMES = [0, 3, 4, 6, 11]
_CHECKED_SIZE = 184, 256  # As with 1080p, the coded picture is taller than the shown one.


@asynccontextmanager
async def open_reader(
    decoder: str,
    want_planes: bool | None = None,
    pin_memory: bool = False,
    patience: float = DECODER_SILENCE_SECONDS,
    budget: DeviceBudget | None = AMPLE,
) -> AsyncIterator[MediaReader]:
    """`decoder` is a decoder's name, or "auto". By default, planes come only with NVDEC.

    With no `budget`, nothing is decoded on the GPU.
    """
    if decoder != "auto" and decoder not in DECODERS:
        raise CannotStart(f"unknown decoder {decoder!r}: choose from auto, {', '.join(DECODERS)}")
    no_gpu = _why_not_on_gpu(want_planes, budget)
    pool, working = WorkerPool(pin_memory, patience, None if no_gpu else budget), []
    try:
        await pool.start(REFERENCE)
        for name in AUTO if decoder == "auto" else [decoder]:
            missing = decoder_class(name).missing_from_host() or (name == "nvdec" and no_gpu)
            try:
                if missing:
                    raise CannotStart(missing)
                if name != REFERENCE:
                    await pool.start(name)
                    await _check(pool, name)
                working.append(name)
            except Exception as error:  # torch and the driver fail in many ways of their own.
                if decoder != "auto":
                    raise CannotStart(f"decoder {name} cannot run: {first_line(error)}") from error
                level = logging.INFO if missing else logging.WARNING
                log.log(level, "decoder %s is left out: %s", name, first_line(error))
                await pool.stop(name)
        for counter in metrics.DECODES, metrics.FRAMES_DECODED, metrics.FRAMES_USED:
            counter.clear()  # Of the checks, which were no one's request.
        for name in working:  # A counter is served only once it has its label.
            metrics.DECODER_FALLBACKS.labels(name)
            metrics.DECODER_RESTARTS.labels(name)
        yield MediaReader(pool, working, want_planes or "nvdec" in working)
    finally:
        await pool.stop()


def _why_not_on_gpu(want_planes: bool | None, budget: DeviceBudget | None) -> str | None:
    if want_planes is False:
        return "the model is not on a GPU"
    if not budget or budget.worker < LEAST.worker:
        return "the model leaves no GPU memory for decoding"
    return None


async def _check(pool: WorkerPool, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            await _compare(pool, name, Path(folder, "bt709.mp4"), bt709=True)
        except InvalidRequest:
            if pool.gpus[name]:
                raise
            # A decoder on the CPU may refuse HD colours, but may not get them wrong.
            await _compare(pool, name, Path(folder, "bt601.mp4"), bt709=False)


async def _compare(pool: WorkerPool, name: str, path: Path, bt709: bool) -> None:
    y, x = np.indices(_CHECKED_SIZE) / 3
    pictures = (np.dstack([x + 12 * t, 240 - y - 9 * t, x + y]).astype(np.uint8) for t in range(12))
    codec = "libx264" if pool.gpus[name] else "libvpx-vp9"  # DALI's CPU back end needs VP9.
    options = {"g": "6", "sc_threshold": "0"}
    await asyncio.to_thread(write_video, path, pictures, 12, codec, options=options, bt709=bt709)
    index = await MediaReader(pool, [REFERENCE], False).index(path)
    route = replace(MediaReader(pool, [name], True).route(index.track), fallback=None)

    async def read(decoder: str) -> NDArray[np.int64]:
        reader = MediaReader(pool, [decoder], route.planes)
        frames = reader.frames(path, index, _CHECKED_FRAMES, route if decoder == name else None)
        return np.array([host_rgb(frame, index.track) async for frame in frames], np.int64)

    # One read for each worker, so that all of them have set up their device.
    reads = map(read, [REFERENCE] + [name] * pool.sizes[name])
    frames = []
    for result in await asyncio.gather(*reads, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        frames.append(result)
    tolerated = 0 if route.colour == "planes" else _TOLERATED_LEVELS
    if (difference := np.abs(np.array(frames) - frames[0]).max()) > tolerated:
        raise UserFacingError(f"its frames differ from {REFERENCE}'s by up to {difference} levels")
