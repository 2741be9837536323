"""Starts the decoders that this host can run, each once it has matched the reference."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np

from telecine_server import metrics
from telecine_server.decode.decoder import AUTO, DECODERS, REFERENCE, decoder_class
from telecine_server.decode.pool import WorkerPool
from telecine_server.decode.pyav.write import write_video
from telecine_server.decode.reader import MediaReader
from telecine_server.decode.rgb import host_rgb
from telecine_server.errors import CannotStart, ServerError
from telecine_server.limits import DECODER_SILENCE_SECONDS

log = logging.getLogger(__name__)

# Colour converters round differently. A wrong frame or matrix is off by far more.
_TOLERATED_LEVELS = 6


@asynccontextmanager
async def open_reader(
    decoder: str,
    want_planes: bool | None = None,
    pin_memory: bool = False,
    patience: float = DECODER_SILENCE_SECONDS,
) -> AsyncIterator[MediaReader]:
    """`decoder` is a decoder's name, or "auto". By default, planes come only with NVDEC."""
    if decoder != "auto" and decoder not in DECODERS:
        raise CannotStart(f"unknown decoder {decoder!r}: choose from auto, {', '.join(DECODERS)}")
    pool, working = WorkerPool(pin_memory, patience), []
    try:
        await pool.start(REFERENCE, decoder_class(REFERENCE).worker_count())
        for name in AUTO if decoder == "auto" else [decoder]:
            try:
                if name == "nvdec" and want_planes is False:
                    raise CannotStart("the model is not on a GPU")
                if name != REFERENCE:
                    await _start_checked(pool, name)
                working.append(name)
            except ServerError as error:
                if decoder != "auto":
                    raise CannotStart(f"decoder {name} cannot run: {error}") from error
                level = logging.WARNING if name in pool.sizes else logging.INFO
                log.log(level, "decoder %s is left out: %s", name, error)
                await pool.stop(name)
        for counter in metrics.DECODES, metrics.FRAMES_DECODED, metrics.FRAMES_USED:
            counter.clear()  # Of the checks, which were no one's request.
        yield MediaReader(pool, working, want_planes or "nvdec" in working)
    finally:
        await pool.stop()


async def _start_checked(pool: WorkerPool, name: str) -> None:
    if missing := decoder_class(name).missing_from_host():
        raise CannotStart(missing)
    await pool.start(name, decoder_class(name).worker_count())
    y, x = np.mgrid[:192, :256] / 3
    pictures = (np.dstack([x + 12 * t, y + 9 * t, x + y]).astype(np.uint8) for t in range(12))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.mp4")
        codec = "libx264" if pool.on_gpu[name] else "libvpx-vp9"  # DALI's CPU back end needs VP9.
        write_video(path, pictures, 12, codec, options={"g": "6"})
        tested, reference = MediaReader(pool, [name], True), MediaReader(pool, [REFERENCE], False)
        index = await reference.index(path)

        async def read(reader: MediaReader) -> np.ndarray:
            frames = reader.frames(path, index, [1, 3, 4])
            return np.array([host_rgb(frame, index.track) async for frame in frames], int)

        # One read for each worker, so that all of them have set up their device.
        readers = [reference] + [tested] * pool.sizes[name]
        expected, *results = await asyncio.gather(*map(read, readers))
    if (difference := np.abs(results - expected).max()) > _TOLERATED_LEVELS:
        raise ServerError(f"its frames differ from {REFERENCE}'s by up to {difference} levels")
