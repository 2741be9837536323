"""Frames as image files, with no model: for `telecine frames`, other endpoints and reports."""

import asyncio
import io
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import TypedDict

from PIL import Image

from telecine_media.errors import InvalidRequest
from telecine_media.frame import Frame, as_rgb, host_rgb
from telecine_media.frame_sampling import FramePlan, FrameSampling, plan_frames
from telecine_media.index import FrameIndex, Track
from telecine_media.reader import MediaReader, open_reader

_PNGS_AT_ONCE = 8
_MAX_THUMBNAILS = 64
_MAX_THUMBNAIL_SIDE = 1024
_DEFAULT_THUMBNAIL_SIDE = 192
_THUMBNAIL_QUALITY = 70


class FramesReport(TypedDict):
    """The output of `telecine frames --json`."""

    frame_count: int
    frame_indices: list[int]
    timestamps: list[float]
    width: int
    height: int
    decoder: str
    seconds: float  # Indexing and decoding, without starting the workers or writing files.


async def export_frames(
    path: Path, sampling: FrameSampling, decoder: str, out: Path | None
) -> FramesReport:
    """Decodes the sampled frames, and writes each to `out/<index>.png` if `out` is given."""
    path = path.resolve()
    async with open_reader(decoder) as reader:
        started = time.perf_counter()
        writing_seconds = 0.0
        index = await reader.index(path)
        plan = plan_frames(index, sampling.pick(index), sampling)
        read = reader.frames(path, index, plan.frame_indices)
        numbers = iter(plan.frame_indices)
        unwritten: dict[Path, Frame] = {}
        async with aclosing(aiter(read)) as frames:
            async for frame in frames:
                rgb, number = as_rgb(frame, index.track), next(numbers)
                if not out:
                    continue
                unwritten[out / f"{number}.png"] = rgb
                if len(unwritten) == _PNGS_AT_ONCE or number == plan.frame_indices[-1]:
                    # Blocking the loop pauses the decoders too, so this time can be subtracted.
                    paused = time.perf_counter()
                    out.mkdir(parents=True, exist_ok=True)
                    _write_pngs(unwritten, index.track, (plan.width, plan.height))
                    unwritten.clear()
                    writing_seconds += time.perf_counter() - paused
        return FramesReport(
            frame_count=plan.frame_count,
            frame_indices=plan.frame_indices,
            timestamps=plan.timestamps,
            width=plan.width,
            height=plan.height,
            decoder=read.decoder,
            seconds=time.perf_counter() - started - writing_seconds,
        )


async def sample_jpegs(
    reader: MediaReader, path: Path, sampling: FrameSampling, quality: int
) -> tuple[FramePlan, list[bytes]]:
    """Plans a video's frames, and returns the plan with each of its frames as a JPEG."""
    index = await reader.index(path)
    plan = plan_frames(index, sampling.pick(index), sampling)
    size = plan.width, plan.height
    return plan, await _read_jpegs(reader, path, index, plan.frame_indices, size, quality)


async def thumbnails(
    reader: MediaReader, path: Path, indices: Sequence[int], max_side: int
) -> list[bytes]:
    """Returns a small JPEG for each index, in the same order. A `max_side` of 0 is the default."""
    if not 1 <= len(indices) <= _MAX_THUMBNAILS or max_side > _MAX_THUMBNAIL_SIDE:
        raise InvalidRequest(
            f"ask for 1 to {_MAX_THUMBNAILS} frames, of at most {_MAX_THUMBNAIL_SIDE} pixels a side"
        )
    index = await reader.index(path)
    if max(indices) >= index.frame_count:
        raise InvalidRequest(f"no frame {max(indices)}: the video has {index.frame_count}")
    sides = index.track.width, index.track.height
    scale = min((max_side or _DEFAULT_THUMBNAIL_SIDE) / max(sides), 1)
    width, height = (max(round(side * scale), 1) for side in sides)
    wanted = sorted(set(indices))
    jpegs = await _read_jpegs(reader, path, index, wanted, (width, height), _THUMBNAIL_QUALITY)
    return [jpegs[wanted.index(frame)] for frame in indices]


async def _read_jpegs(
    reader: MediaReader,
    path: Path,
    index: FrameIndex,
    indices: Sequence[int],
    size: tuple[int, int],
    quality: int,
) -> list[bytes]:
    def encode(frame: Frame) -> bytes:
        jpeg = io.BytesIO()
        _to_image(frame, index.track, size).save(jpeg, "JPEG", quality=quality, optimize=True)
        return jpeg.getvalue()

    # The server's metrics count only the decoding that answers need.
    read = reader.frames(path, index, indices, counted=False)
    async with aclosing(aiter(read)) as frames:
        return [await asyncio.to_thread(encode, frame) async for frame in frames]


def _write_pngs(frames: dict[Path, Frame], track: Track, size: tuple[int, int]) -> None:
    def write(path: Path) -> None:
        _to_image(frames[path], track, size).save(path, compress_level=1)

    with ThreadPoolExecutor() as threads:
        for future in [threads.submit(write, path) for path in frames]:
            future.result()


def _to_image(frame: Frame, track: Track, size: tuple[int, int]) -> Image.Image:
    """Returns the frame upright, at this width and height."""
    return Image.fromarray(host_rgb(frame, track)).resize(size, Image.Resampling.LANCZOS)
