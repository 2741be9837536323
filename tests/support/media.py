"""Generated videos and images, and the plain decode that telecine's frames must equal."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw

from telecine_server.decode.pyav.write import write_video


def pictures(count, width=192, height=160, seed=0):
    """Smooth moving texture: it gets B-frames, and no two frames are alike."""
    noise = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC))
    for frame in range(count):
        yield np.roll(texture, (frame // width, frame), (0, 1))


def clip(path, count=60, fps=10, seed=0, size=(192, 160), **encoding):
    encoding.setdefault("options", {"g": "15", "bf": "3", "sc_threshold": "0"})
    write_video(path, pictures(count, *size, seed), fps, **encoding)
    return path


def ball(colour, x=160, size=(320, 240)):
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).circle((x, size[1] / 2), size[1] / 3, colour)
    return picture


def ball_clip(path, colour, seconds=3):
    frames = (np.asarray(ball(colour, 90 + 3 * frame)) for frame in range(seconds * 10))
    write_video(path, frames, 10)
    return path


def remux(source, target, retime=lambda stamp: stamp, skip=0, rotation=0, **container_options):
    """Copies the packets. `retime` maps timestamps in frames; an MP4 hides those below 0."""
    with av.open(source) as reader, av.open(target, "w", options=container_options) as writer:
        stream = reader.streams.video[0]
        copy = writer.add_stream_from_template(stream)
        if rotation:
            copy.set_display_rotation(rotation)
        tick = 1 / (stream.average_rate * stream.time_base)
        for packet in [packet for packet in reader.demux(stream) if packet.size][skip:]:
            packet.pts, packet.dts = (
                round(retime(Fraction(stamp) / tick) * tick) for stamp in (packet.pts, packet.dts)
            )
            packet.stream = copy
            writer.mux(packet)
    return target


def decode_from_start(path, keep=None):
    """The frame count, and {index: (upright RGB, time)} for the frames to keep."""
    frames, count = {}, 0
    with av.open(path) as container:
        for frame in container.decode(container.streams.best("video")):
            if keep is None or count in keep:
                upright = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)
                frames[count] = upright, frame.time
            count += 1
    return count, frames
