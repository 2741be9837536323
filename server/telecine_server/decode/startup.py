"""Starts the decoders that this host can run, each once it has matched the reference."""

import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import numpy as np

from telecine_server.decode.decoder import DECODERS, REFERENCE, Frame, decoder_class
from telecine_server.decode.pool import WorkerPool
from telecine_server.decode.pyav.write import write_video
from telecine_server.decode.reader import MediaReader
from telecine_server.errors import CannotStart, ServerError
from telecine_server.timing import Stopwatch

log = logging.getLogger(__name__)

# Colour converters round differently. A wrong frame or matrix is off by far more.
_TOLERATED_LEVELS = 4


@asynccontextmanager
async def open_reader(decoder: str) -> AsyncIterator[MediaReader]:
    """`decoder` is a decoder's name, or "auto" for all that work here."""
    if decoder != "auto" and decoder not in DECODERS:
        raise CannotStart(f"unknown decoder {decoder!r}: choose auto, {' or '.join(DECODERS)}")
    async with AsyncExitStack() as stack:
        pools: dict[str, WorkerPool] = {}

        async def start(name: str) -> None:
            if missing := decoder_class(name).missing_from_host():
                raise CannotStart(missing)
            pools[name] = WorkerPool(name, decoder_class(name).worker_count())
            stack.push_async_callback(pools[name].close)
            await pools[name].start()

        await start(REFERENCE)
        working = []
        for name in DECODERS if decoder == "auto" else [decoder]:
            try:
                if name != REFERENCE:
                    await start(name)
                    await check_against_reference(MediaReader(pools, [name]), name)
                working.append(name)
            except ServerError as error:
                if decoder != "auto":
                    raise CannotStart(f"decoder {name} cannot run: {error}") from error
                level = logging.WARNING if name in pools else logging.INFO
                log.log(level, "decoder %s is left out: %s", name, error)
                if name in pools:
                    await pools.pop(name).close()
        yield MediaReader(pools, working)


async def check_against_reference(reader: MediaReader, decoder: str) -> None:
    y, x = np.mgrid[:192, :256]
    pictures = (np.dstack([x + 9 * t, y + 5 * t, x + y]).astype(np.uint8) for t in range(24))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.mp4")
        write_video(path, pictures, fps=12, options={"g": "12"})
        index = await reader.index(path)

        async def read(name: str) -> list[np.ndarray]:
            frames = reader.frames(path, index, index.spread_evenly(5), name, Stopwatch())
            return [on_host(frame).astype(int) async for frame in frames]

        difference = np.abs(np.subtract(await read(decoder), await read(REFERENCE))).max()
    if difference > _TOLERATED_LEVELS:
        raise ServerError(f"its frames differ from {REFERENCE}'s by up to {difference} levels")


def on_host(frame: Frame) -> np.ndarray:
    return frame if isinstance(frame, np.ndarray) else frame.cpu().numpy()
