"""Makes videos like Video-MME's, by default in H.264 with a keyframe every five seconds."""

from collections.abc import Callable, Iterator
from itertools import count, cycle, islice
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from telecine_media.backends.pyav.write import write_video

FOLDER = Path("build/videos")
FPS = 30
# Video-MME's mean lengths.
SECONDS = {"short": 81, "medium": 516, "long": 2467}

Pictures = Iterator[NDArray[np.uint8]]

_SIZE = (1280, 720)
_LOOP_FRAMES = 600
_ENCODING = {"b": "800k", "bf": "3", "g": "150", "sc_threshold": "0"}


def make_video(folder: Path, seconds: int, footage: Path | None) -> Path:
    """A 720p video of the footage, or of drawn texture, looped."""
    name = footage.stem if footage else "drawn"
    loop = make_loop(folder / f"{name}-loop.mp4", scenery(footage, _SIZE), "libx264", _ENCODING)
    return lengthen(loop, folder / f"{name}-{seconds}s.mp4", seconds)


def make_loop(path: Path, pictures: Pictures, codec: str, options: dict[str, str]) -> Path:
    """At most 20 seconds of the pictures, unless the file is already there."""
    frames = islice(pictures, _LOOP_FRAMES)
    return _once(path, lambda draft: write_video(draft, frames, FPS, codec, options=options))


def lengthen(loop: Path, path: Path, seconds: int) -> Path:
    """Repeats the loop's packets, which takes no encoding."""
    return _once(path, lambda draft: _repeat(loop, draft, seconds * FPS))


def scenery(footage: Path | None, size: tuple[int, int], seed: int = 0) -> Pictures:
    return _filmed(footage, size) if footage else _drawn(size, seed)


def _once(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(draft := path.with_stem("draft"))
        draft.replace(path)
    return path


def _filmed(footage: Path, size: tuple[int, int]) -> Pictures:
    while True:
        with av.open(footage) as container:
            for frame in container.decode(video=0):
                yield np.asarray(frame.reformat(*size, "rgb24").to_ndarray(), np.uint8)


def _drawn(size: tuple[int, int], seed: int) -> Pictures:
    """A slow pan over texture, with a patch that moves the other way."""
    width, height = size
    noise = np.random.default_rng(seed).integers(0, 256, (80, 160, 3), np.uint8)
    canvas = width + 1280, height + 560
    texture = np.asarray(Image.fromarray(noise).resize(canvas, Image.Resampling.BICUBIC))
    for frame in count():
        picture = texture[frame // 2 :, frame:][:height, :width].copy()
        patch = picture[200:500, frame : frame + 300]
        patch[:] = texture[: patch.shape[0], : patch.shape[1]]
        yield picture


def _repeat(loop: Path, path: Path, frames: int) -> None:
    with av.open(loop) as source, av.open(path, "w") as target:
        stream = source.streams.video[0]
        copy = target.add_stream_from_template(stream)
        packets = [(p, p.pts or 0, p.dts or 0) for p in source.demux(stream) if p.size]
        for number, (original, pts, dts) in enumerate(islice(cycle(packets), frames)):
            shift = number // len(packets) * (stream.duration or 0)
            packet = av.Packet(bytes(original))
            packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, original.duration
            packet.time_base, packet.is_keyframe = original.time_base, original.is_keyframe
            packet.stream = copy
            target.mux(packet)
