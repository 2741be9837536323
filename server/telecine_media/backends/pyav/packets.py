"""Every packet's presentation time and flags: from an MP4's sample table, or by demuxing."""

import os
import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from av.container import InputContainer
from av.packet import Packet
from av.video.stream import VideoStream
from numpy.typing import NDArray

from telecine_media._heartbeat import with_heartbeat
from telecine_media.backends.pyav.container import demux, open_container, select_stream
from telecine_media.backends.pyav.ffmpeg_log import check_ffmpeg_log
from telecine_media.errors import InvalidRequest, OverLimit
from telecine_media.limits import MAX_FILE_FRAMES

_KEYFRAME, _DISCARDED = 1, 2  # The flags of FFmpeg's index entries.
_CHECKED_PACKETS = 64

_Span = tuple[int, int]  # The start and end of an MP4 box's contents in the file.


class Packets(NamedTuple):
    """A stream's packets, in decoding order."""

    pts: NDArray[np.int64]
    keyframe: NDArray[np.bool_]
    discarded: NDArray[np.bool_]
    last_duration: int  # Of the last frame shown, or 0 if unknown.


def read_packets(path: str, stream_index: int) -> Packets | None:
    """Lists the stream's packets, or returns None if one has no presentation time."""
    with open_container(path) as container:
        stream = select_stream(container, stream_index)
        if container.format.name.startswith("mov"):
            packets = _from_sample_table(path, container, stream)
            if packets:
                return packets
    with open_container(path) as container, check_ffmpeg_log(container.format.name):
        return _collect(demux(container, select_stream(container, stream_index)))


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
    """Lists an MP4's packets without reading them.

    FFmpeg's copy of the table has decoding times only, so the file's composition offsets are added.
    Edit lists and fragments can make the two disagree. The packets at both ends are therefore
    demuxed as a check, and None is returned unless they match.
    """
    entries = stream.index_entries
    count = len(entries)
    if not count:
        return None
    if count > MAX_FILE_FRAMES:
        raise OverLimit(f"the video has over {MAX_FILE_FRAMES} frames")
    needed = entries[count - 1].pos + entries[count - 1].size
    if container.size and needed > container.size:
        raise InvalidRequest(f"the video is truncated: it has {container.size} of {needed} bytes")
    offsets = _composition_offsets(path, stream.id, count)
    head = _collect(islice(container.demux(stream), _CHECKED_PACKETS))
    if offsets is None or head is None:
        return None
    dts = np.fromiter((entry.timestamp for entry in with_heartbeat(entries)), np.int64, count)
    flags = np.fromiter((entry.flags for entry in with_heartbeat(entries)), np.int64, count)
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


def _composition_offsets(path: str, track_id: int, sample_count: int) -> NDArray[np.int64] | None:
    """Reads each sample's presentation time less its decoding time (ISO/IEC 14496-12).

    PyAV does not expose this part of the sample table. The result is None unless the file is
    unfragmented and its table has exactly `sample_count` samples.
    """
    with Path(path).open("rb") as file:
        try:
            movie = next(_find_boxes(file, (0, file.seek(0, os.SEEK_END)), b"moov"))
            if any(_find_boxes(file, movie, b"mvex")):
                return None
            track = next(
                t for t in _find_boxes(file, movie, b"trak") if _track_id(file, t) == track_id
            )
            table = next(_find_boxes(file, track, b"mdia", b"minf", b"stbl"))
            box = next(_find_boxes(file, table, b"ctts"), None)
            if not box:
                return np.zeros(sample_count, np.int64)
            file.seek(box[0] + 8)  # Past the version, flags and entry count.
            runs = np.frombuffer(file.read(box[1] - box[0] - 8), ">i4").reshape(-1, 2)
            counts, offsets = runs.T.astype(np.int64)
            return np.repeat(offsets, counts) if counts.sum() == sample_count else None
        except (StopIteration, ValueError, struct.error):
            return None


def _track_id(file: BinaryIO, track: _Span) -> int | None:
    for start, _ in _find_boxes(file, track, b"tkhd"):
        file.seek(start)
        header = file.read(24)
        return int(struct.unpack_from(">i", header, 20 if header[:1] == b"\1" else 12)[0])
    return None


def _find_boxes(file: BinaryIO, within: _Span, name: bytes, *inner: bytes) -> Iterator[_Span]:
    """Yields the contents of each box at this path of names."""
    position, end = within
    while position + 8 <= end:
        file.seek(position)
        size, kind = struct.unpack(">I4s", file.read(8))
        if size == 1:
            (size,) = struct.unpack(">Q", file.read(8))
        if size < 8 or position + size > end:
            return
        if kind == name:
            span = (file.tell(), position + size)
            if inner:
                yield from _find_boxes(file, span, *inner)
            else:
                yield span
        position += size
