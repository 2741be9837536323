"""Builds a video's frame index, by the cheapest means that gives every frame's time."""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorRange
from av.video.stream import VideoStream
from numpy.typing import NDArray

from telecine_media.backends.pyav.container import (
    check_codec,
    demux,
    open_container,
    select_stream,
    translate_ffmpeg_errors,
)
from telecine_media.backends.pyav.integrity import check_not_truncated
from telecine_media.backends.pyav.packets import Packets, read_packets
from telecine_media.errors import InvalidRequest, OverLimit
from telecine_media.index import FrameIndex, Track
from telecine_media.limits import MAX_SIDE

# Codecs with one frame in each packet. Others have hidden, packed or empty frames.
_FRAME_PER_PACKET = {"h264", "hevc", "vp9", "av1", "mpeg2video", "mjpeg", "prores", "ffv1"}
# Containers that store presentation times. For the others FFmpeg guesses, wrongly with B-frames.
_TIMED_CONTAINERS = {"mov", "matroska", "flv", "mpegts", "ivf"}
# In these containers, a step of over 10 s is a jump of the clock, as in ffmpeg and ffplay.
_JUMPING_CONTAINERS = {"mpegts", "mpeg"}
_CLOCK_JUMP_S = 10
_MAX_REORDERED_FRAMES = 16


def probe(path: str) -> FrameIndex:
    with translate_ffmpeg_errors():
        with open_container(path) as container:
            kind = container.format.name.split(",")[0]
            check_not_truncated(path, kind)
            track, first_pts, step = _read_track(container)
        if first_pts is not None and _packets_are_timed_frames(track, kind):
            packets = read_packets(path, track.stream)
            index = _from_packets(track, packets, first_pts, step) if packets else None
            if index and not _clock_jumps(np.diff(index.pts), track, kind).any():
                return index
        return _by_decoding(path, track, kind, step)


def first_frame_seconds(path: str) -> float:
    """The first frame's time on the container's clock, which its other streams share."""
    with open_container(path) as container:
        track, first_pts, _ = _read_track(container)
    return float((first_pts or 0) * Fraction(*track.time_base))


def _read_track(container: InputContainer) -> tuple[Track, int | None, int]:
    """Returns the track, its first frame's time, and the usual time between frames."""
    stream = select_stream(container, _best_video_stream(container).index)
    codec = stream.cctx
    if max(codec.width, codec.height) > MAX_SIDE:
        raise OverLimit(f"{codec.width}x{codec.height} frames are over {MAX_SIDE} pixels a side")
    # Only a decoded frame tells the rotation, and where the decodable frames begin.
    codec.thread_count = 1
    first = next(container.decode(stream), None)
    if first is None or not stream.time_base:
        raise InvalidRequest("the video has no frames that can be decoded")
    aspect = stream.sample_aspect_ratio or Fraction(1)
    track = Track(
        stream=stream.index,
        codec=codec.codec.canonical_name,
        pixel_format=first.format.name,
        stored_width=first.width,
        stored_height=first.height,
        pixel_aspect=(aspect.numerator, aspect.denominator),
        matrix=first.colorspace,
        full_range=first.color_range == ColorRange.JPEG or first.format.name.startswith("yuvj"),
        quarter_turns=round(first.rotation / 90) % 4,
        time_base=(stream.time_base.numerator, stream.time_base.denominator),
        end_pts=0,
        seekable=False,
        interlaced=first.interlaced_frame,
    )
    step = max(round(1 / ((stream.guessed_rate or 25) * Fraction(*track.time_base))), 1)
    return track, first.pts, step


def _packets_are_timed_frames(track: Track, container: str) -> bool:
    if track.interlaced and (track.codec, container) == ("h264", "mpegts"):
        return False  # Each field may have a packet of its own.
    one_each = track.codec in _FRAME_PER_PACKET or (track.codec, container) == ("mpeg4", "mov")
    return one_each and container in _TIMED_CONTAINERS


def _best_video_stream(container: InputContainer) -> VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, VideoStream) or stream.disposition & Disposition.attached_pic:
        raise InvalidRequest("the file has no video track")
    check_codec(stream)
    return stream


def _from_packets(track: Track, packets: Packets, first_pts: int, step: int) -> FrameIndex | None:
    """Returns None where timestamps repeat or jump back, as in recordings joined end to end."""
    shown = ~packets.discarded & (packets.pts >= first_pts)
    pts, keyframes = np.sort(packets.pts[shown]), packets.pts[packets.keyframe]
    ordered = np.diff(np.sort(packets.pts)).all() and (np.diff(keyframes) > 0).all()
    if not (ordered and len(pts) and len(keyframes) and keyframes[0] <= pts[0] == first_pts):
        return None
    duration = packets.last_duration or step
    if len(pts) > 1 and packets.pts.max() > pts[-1]:
        # The video was trimmed. FFmpeg's duration also covers any frames that the trim removed.
        duration = min(duration, int(pts[-1] - pts[-2]))
    end_pts = int(pts[-1]) + duration
    return FrameIndex(replace(track, end_pts=end_pts, seekable=True), pts, keyframes)


def _by_decoding(path: str, track: Track, container_name: str, step: int) -> FrameIndex:
    stamps: list[int | None] = []
    is_keyframe, duration = [], 0
    with open_container(path) as container:
        packets = demux(container, select_stream(container, track.stream))
        for frame in (frame for packet in packets for frame in packet.decode()):
            stamps.append(frame.pts)
            is_keyframe.append(frame.key_frame)
            duration = frame.duration
    if _tell_nothing(stamps, container_name):
        pts, duration = np.arange(len(stamps)) * step, step
    else:
        pts = _ascending(np.array(stamps, np.int64), track, container_name, step)
    end_pts = int(pts[-1]) + (duration or step)
    return FrameIndex(replace(track, end_pts=end_pts), pts, pts[is_keyframe])


def _tell_nothing(stamps: list[int | None], container: str) -> bool:
    """Whether a stamp is missing, most repeat the one before, or FFmpeg's guesses collide."""
    if None in stamps:
        return True
    if container in _TIMED_CONTAINERS:
        return sum(a == b for a, b in pairwise(stamps)) > len(stamps) / 2
    return len(set(stamps)) < len(stamps)


def _ascending(
    stamps: NDArray[np.int64], track: Track, container: str, step: int
) -> NDArray[np.int64]:
    """Returns the times of frames as they are shown. A jump of the clock takes one usual step."""
    ordered = np.sort(stamps)
    places = np.abs(np.argsort(stamps) - np.arange(len(stamps)))
    if np.diff(ordered).all() and places.max() <= _MAX_REORDERED_FRAMES:
        stamps = ordered  # They are in decoding order, or in order already.
    gaps = np.diff(stamps)
    gaps[(gaps < 0) | _clock_jumps(gaps, track, container)] = step
    pts = np.cumsum([stamps[0], *gaps])
    # A frame that shares its stamp follows one tick later.
    numbers = np.arange(len(pts))
    ascending: NDArray[np.int64] = np.maximum.accumulate(pts - numbers) + numbers
    return ascending


def _clock_jumps(gaps: NDArray[np.int64], track: Track, container: str) -> NDArray[np.bool_]:
    longest = _CLOCK_JUMP_S / Fraction(*track.time_base)
    return (gaps > int(longest)) & (container in _JUMPING_CONTAINERS)
