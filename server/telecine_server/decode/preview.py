"""What a decoder gives for a file, with no model: the work behind `telecine frames`."""

import time
from contextlib import aclosing
from pathlib import Path
from typing import TypedDict

from PIL import Image

from telecine_server.decode.startup import on_host, open_reader
from telecine_server.errors import InvalidRequest
from telecine_server.limits import MAX_FRAMES
from telecine_server.timing import Stopwatch


class Preview(TypedDict):
    frame_count: int
    frame_indices: list[int]
    timestamps: list[float]
    width: int
    height: int
    decoder: str
    seconds: float


async def preview(path: Path, count: int, decoder: str, out: Path | None) -> Preview:
    """Decode `count` evenly spread frames, and write each to `out/<index>.png` if asked."""
    if not 1 <= count <= MAX_FRAMES:
        raise InvalidRequest(f"the frame count must be from 1 to {MAX_FRAMES}, not {count}")
    async with open_reader(decoder) as reader:
        stopwatch, writing = Stopwatch(), 0.0
        index = await reader.index(path.resolve())
        indices = index.spread_evenly(count)
        decoder = reader.decoders_for(index.track)[0]
        names = iter(indices)
        async with aclosing(
            reader.frames(path.resolve(), index, indices, decoder, stopwatch)
        ) as frames:
            async for frame in frames:
                if out:
                    # Blocking the loop holds the decoders too, so this time can be taken out.
                    started = time.perf_counter()
                    out.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(on_host(frame)).save(
                        out / f"{next(names)}.png", compress_level=1
                    )
                    writing += time.perf_counter() - started
        return Preview(
            frame_count=index.frame_count,
            frame_indices=indices,
            timestamps=index.timestamps(indices),
            width=index.track.width,
            height=index.track.height,
            decoder=decoder,
            seconds=stopwatch.elapsed - writing,
        )
