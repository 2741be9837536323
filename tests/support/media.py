"""Generated videos and images, and the plain decode that telecine's frames must equal."""

import os
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw

from telecine_media.backends.pyav.write import write_video
from telecine_media.index import FrameIndex, Track


def textured_frames(count, width=192, height=160, seed=0):
    """Smooth moving texture: it gets B-frames, and no two frames are alike."""
    noise = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC))
    for frame in range(count):
        yield np.roll(texture, (frame // width, frame), (0, 1))


def clip(path, count=60, fps=10, seed=0, size=(192, 160), **encoding):
    encoding.setdefault("options", {"g": "15", "bf": "3", "sc_threshold": "0"})
    write_video(path, textured_frames(count, *size, seed), fps, **encoding)
    if encoding.get("codec") == "libsvtav1":
        # Run as root, it makes its caller a real-time thread. Servers started later would inherit
        # that, and their polling loops would starve each other.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def x264(parameters):
    return {"options": {"x264-params": f"keyint=15:scenecut=0:bframes=3:b-adapt=0:{parameters}"}}


def x265(parameters):
    settings = f"log-level=none:keyint=15:scenecut=0:bframes=7:b-adapt=0:{parameters}"
    return {"codec": "libx265", "options": {"x265-params": settings}}


def ball(colour, x=160, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((x, size[1] / 2), size[1] / 3, colour)
    return image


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


BARS = np.array([[230, 20, 20], [20, 230, 20], [20, 20, 230], [230, 230, 20], [20] * 3, [235] * 3])
# The number of each matrix in ITU-T H.273, and its red and blue weights.
MATRICES = {"bt601": (6, 0.299, 0.114), "bt709": (1, 0.2126, 0.0722), "bt2020": (9, 0.2627, 0.0593)}


def colour_bars(path, matrix, full_range, codec):
    """The planes come from the standards' formulas, not from FFmpeg's conversion."""
    number, red, blue = MATRICES[matrix]
    luma = BARS @ [red, 1 - red - blue, blue]
    chroma = (BARS[:, 2] - luma) / (2 - 2 * blue), (BARS[:, 0] - luma) / (2 - 2 * red)
    if not full_range:
        luma, chroma = 16 + luma * 219 / 255, [plane * 224 / 255 for plane in chroma]
    rows = [np.tile(luma.repeat(32), 160), *(np.tile(128 + c.repeat(16), 80) for c in chroma)]
    planes = np.concatenate(rows).round().astype(np.uint8).reshape(240, 192)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=10, options={"crf": "4"}, width=192, height=160)
        for frame in [av.VideoFrame.from_ndarray(planes, "yuv420p") for _ in range(3)]:
            for tagged in frame, stream.cctx:
                if tagged is frame or not tagged.is_open:
                    tagged.colorspace, tagged.color_range = number, 1 + full_range
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def add_cover_and_track(source, target):
    """Cover art and a short second track, both ahead of the main one."""
    with av.open(source) as reader, av.open(target, "w") as writer:
        cover = writer.add_stream("mjpeg", width=320, height=240, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        second = writer.add_stream("libx264", rate=1, width=320, height=240)
        main = writer.add_stream_from_template(reader.streams.video[0])
        main.disposition = av.stream.Disposition.default
        for stream in cover, second:
            writer.mux(stream.encode(av.VideoFrame.from_image(ball("red"))) + stream.encode(None))
        for packet in reader.demux(video=0):
            if packet.size:
                packet.stream = main
                writer.mux(packet)
    return target


def plain_index(pts, keyframes=None, **changes):
    """A frame index with no file behind it. A tick is a hundredth of a second."""
    track = Track(0, "h264", "yuv420p", 192, 160, (1, 1), 2, False, 0, (1, 100), pts[-1] + 10, True)
    return FrameIndex(replace(track, **changes), np.array(pts), np.array(keyframes or pts[:1]))


def damaged_copies(path, damage):
    """For each keyframe, a copy of the file with these bytes written over the picture's middle."""
    with av.open(path) as container:
        keyframes = [(p.pos, p.size) for p in container.demux(video=0) if p.is_keyframe]
    for number, (position, size) in enumerate(keyframes):
        content, at = bytearray(path.read_bytes()), position + size * 3 // 4
        content[at : at + len(damage)] = damage
        (copy := path.with_stem(f"damaged-{number}")).write_bytes(content)
        yield copy
