"""Makes videos like Video-MME's: H.264 at 30 frames a second, a keyframe every five seconds."""

from collections.abc import Iterator
from itertools import count, cycle, islice
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from telecine_server.decode.pyav.write import write_video

FOLDER = Path("build/videos")
FPS = 30
# Video-MME's mean lengths.
SECONDS = {"short": 81, "medium": 516, "long": 2467}

_SIZE = (1280, 720)
_LOOP_FRAMES = 600
_ENCODING = {"b": "800k", "bf": "3", "g": "150", "sc_threshold": "0"}


def make_video(folder: Path, seconds: int, footage: Path | None) -> Path:
    """A 720p video of the footage, or of drawn texture, looped."""
    folder.mkdir(parents=True, exist_ok=True)
    name = footage.stem if footage else "drawn"
    loop, path = folder / f"{name}-loop.mp4", folder / f"{name}-{seconds}s.mp4"
    draft = folder / "draft.mp4"
    if not loop.exists():
        pictures = _filmed(footage) if footage else _drawn()
        write_video(draft, islice(pictures, _LOOP_FRAMES), FPS, options=_ENCODING)
        draft.replace(loop)
    if not path.exists():
        _repeat(loop, draft, seconds * FPS)
        draft.replace(path)
    return path


def _filmed(footage: Path) -> Iterator[NDArray[np.uint8]]:
    while True:
        with av.open(footage) as container:
            for frame in container.decode(video=0):
                yield np.asarray(frame.reformat(*_SIZE, "rgb24").to_ndarray(), np.uint8)


def _drawn() -> Iterator[NDArray[np.uint8]]:
    """A slow pan over texture, with a patch that moves the other way."""
    noise = np.random.default_rng(0).integers(0, 256, (80, 160, 3), np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((2560, 1280), Image.Resampling.BICUBIC))
    for frame in count():
        picture = texture[frame // 2 :, frame:][: _SIZE[1], : _SIZE[0]].copy()
        picture[200:500, frame : frame + 300] = texture[:300, :300]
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
