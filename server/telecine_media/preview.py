"""What a decoder gives for a file, with no model: the work behind `telecine frames`."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import TypedDict

from PIL import Image

from telecine_media.backends.base import Frame
from telecine_media.frame_sampling import FrameSampling, no_default
from telecine_media.index import Track
from telecine_media.rgb import as_rgb, host_rgb
from telecine_media.startup import open_reader

_WRITTEN_AT_ONCE = 8


class Preview(TypedDict):
    frame_count: int
    frame_indices: list[int]
    timestamps: list[float]
    width: int
    height: int
    decoder: str
    seconds: float


async def preview(path: Path, sampling: FrameSampling, decoder: str, out: Path | None) -> Preview:
    """Decode the frames, and write each to `out/<index>.png` if asked."""
    async with open_reader(decoder) as reader:
        started, writing = time.perf_counter(), 0.0
        index = await reader.index(path.resolve())
        indices = sampling.pick(index, no_default)
        height, width = sampling.size(index.track)
        read, names = reader.frames(path.resolve(), index, indices), iter(indices)
        unwritten: list[tuple[Path, Frame]] = []
        async with aclosing(aiter(read)) as frames:
            async for frame in frames:
                rgb, name = as_rgb(frame, index.track), next(names)
                if not out:
                    continue
                unwritten.append((out / f"{name}.png", rgb))
                if len(unwritten) == _WRITTEN_AT_ONCE or name == indices[-1]:
                    # Blocking the loop holds the decoders too, so this time can be taken out.
                    paused = time.perf_counter()
                    out.mkdir(parents=True, exist_ok=True)
                    _write_all(unwritten, index.track, (width, height))
                    unwritten.clear()
                    writing += time.perf_counter() - paused
        return Preview(
            frame_count=index.frame_count,
            frame_indices=indices,
            timestamps=index.timestamps(indices),
            width=width,
            height=height,
            decoder=read.decoder,
            seconds=time.perf_counter() - started - writing,
        )


def _write_all(frames: Sequence[tuple[Path, Frame]], track: Track, size: tuple[int, int]) -> None:
    def write(path: Path, frame: Frame) -> None:
        picture = Image.fromarray(host_rgb(frame, track)).resize(size, Image.Resampling.LANCZOS)
        picture.save(path, compress_level=1)

    with ThreadPoolExecutor() as threads:
        for writing in [threads.submit(write, *each) for each in frames]:
            writing.result()
