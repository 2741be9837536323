"""Every packet's presentation time and flags: from an MP4's sample table, or by demuxing."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np
from av.container import InputContainer
from av.packet import Packet
from av.video.stream import VideoStream
from numpy.typing import NDArray

from telecine_media.backends.pyav.container import demux, open_container, read_only
from telecine_media.backends.pyav.ffmpeg_log import refusing_complaints
from telecine_media.errors import InvalidRequest, OverLimit
from telecine_media.limits import MAX_FILE_FRAMES
from telecine_media.mp4 import composition_offsets
from telecine_media.workers.heartbeat import beating

_KEYFRAME, _DISCARDED = 1, 2  # The flags of FFmpeg's index entries.
_CHECKED_PACKETS = 64


class Packets(NamedTuple):
    """In decoding order."""

    pts: NDArray[np.int64]
    keyframe: NDArray[np.bool_]
    discarded: NDArray[np.bool_]
    last_duration: int  # Of the last frame shown, or 0 if unknown.


def read_packets(path: str, stream_index: int) -> Packets | None:
    """None if a packet has no presentation time."""
    with open_container(path) as container:
        stream = read_only(container, stream_index)
        if container.format.name.startswith("mov") and (
            packets := _from_sample_table(path, container, stream)
        ):
            return packets
    with open_container(path) as container, refusing_complaints(container.format.name):
        return _collect(demux(container, read_only(container, stream_index)))


def _collect(packets: "Iterable[Packet[VideoStream]]") -> Packets | None:
    pts, keyframe, discarded = [], [], []
    last = None
    for packet in packets:
        if not packet.size:
            continue
        if packet.pts is None:
            return None
        pts.append(packet.pts)
        keyframe.append(packet.is_keyframe)
        discarded.append(packet.is_discard)
        if not packet.is_discard and (last is None or packet.pts > last[0]):
            last = packet.pts, packet.duration or 0
    if last is None:
        return None
    return Packets(np.array(pts, np.int64), np.array(keyframe), np.array(discarded), last[1])


def _from_sample_table(path: str, container: InputContainer, stream: VideoStream) -> Packets | None:
    """FFmpeg's copy of the table has decoding times only, so add the file's composition offsets.

    Edit lists and fragments can make the two disagree. The packets at both ends are therefore
    demuxed as a check, and None is returned unless they match.
    """
    entries = stream.index_entries
    if not (count := len(entries)):
        return None
    if count > MAX_FILE_FRAMES:
        raise OverLimit(f"the video has over {MAX_FILE_FRAMES} frames")
    if (needed := entries[count - 1].pos + entries[count - 1].size) > (container.size or needed):
        raise InvalidRequest(f"the video is truncated: it has {container.size} of {needed} bytes")
    offsets = composition_offsets(path, stream.id, count)
    head = _collect(islice(container.demux(stream), _CHECKED_PACKETS))
    if offsets is None or head is None:
        return None
    dts = np.fromiter((entry.timestamp for entry in beating(entries)), np.int64, count)
    flags = np.fromiter((entry.flags for entry in beating(entries)), np.int64, count)
    pts = dts + offsets
    pts += head.pts[0] - pts[0]

    container.seek(int(pts[max(count - _CHECKED_PACKETS, 0)]), stream=stream)
    tail = _collect(container.demux(stream))
    if tail is None:
        return None
    table = Packets(pts, flags & _KEYFRAME != 0, flags & _DISCARDED != 0, tail.last_duration)
    for demuxed, part in (head, slice(len(head.pts))), (tail, slice(-len(tail.pts), None)):
        for ours, theirs in zip(table[:3], demuxed[:3], strict=True):
            if not np.array_equal(ours[part], theirs):
                return None
    return table
