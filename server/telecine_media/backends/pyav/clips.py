"""Cuts a keyframe run out as a plain MP4: one track, no edit list, no rotation, a steady rate."""

import io
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.bitstream import BitStreamFilterContext
from av.packet import Packet
from av.video.frame import PictureType
from av.video.stream import VideoStream

from telecine_media.backends.pyav.source import Source
from telecine_media.errors import InvalidRequest
from telecine_media.index import Run

_TICK = Fraction(1, 25)
_UNCROP = "h264_metadata=crop_right=0:crop_bottom=0"
_OPEN_KEYFRAMES = "this decoder cannot start from the video's keyframes, which are open: use pyav"


class Clip(NamedTuple):
    """One keyframe run as an MP4 in memory."""

    data: bytes
    wanted: list[int]  # The run's frames, by their positions in the clip.
    size: tuple[int, int]  # The height and width of its frames.


def cut_clip(source: Source, run: Run, uncrop: bool = False) -> Clip:
    """Copies the run's packets. With `uncrop`, H.264 frames keep their right and bottom padding."""
    keyframe, unread, packets = run.keyframes[0], set(run.pts), []
    for packet in source.from_keyframe(keyframe):
        if not packet.size or packet.pts is None:
            continue
        if packet.pts >= keyframe:
            packets.append((packet.pts, Packet(bytes(packet))))  # Without flags or side data.
            unread.discard(packet.pts)
            if not unread:
                break
        # An open GOP's leading frames are left out, which H.264's frame numbering does not allow.
        elif source.stream.cctx.name == "h264":
            raise InvalidRequest(_OPEN_KEYFRAMES)
    if unread:
        raise InvalidRequest(f"the video is damaged: frame {run.indices[-1]} is missing")
    _check_keyframe(source.stream, packets[0][1])

    positions = {pts: position for position, pts in enumerate(sorted(pts for pts, _ in packets))}
    delay = max(order - positions[pts] for order, (pts, _) in enumerate(packets))
    size = source.track.stored_height, source.track.stored_width
    with io.BytesIO() as file:
        with av.open(file, "w", "mp4", container_options={"use_editlist": "0"}) as clip:
            stream = clip.add_stream_from_template(source.stream)
            uncropping = None
            if uncrop and source.track.codec == "h264":
                uncropping = BitStreamFilterContext(_UNCROP, source.stream, stream)
                size = source.codec.coded_height, source.codec.coded_width
                stream.cctx.height, stream.cctx.width = size
                stream.cctx.codec_tag = "avc1"  # The filter has copied the source's.
            stream.set_display_rotation(0)
            for order, (pts, copy) in enumerate(packets):
                if uncropping:
                    (copy,) = uncropping.filter(copy)
                copy.pts, copy.dts, copy.duration = positions[pts] + delay, order, 1
                copy.time_base, copy.is_keyframe, copy.stream = _TICK, order == 0, stream
                clip.mux(copy)
        return Clip(file.getvalue(), [positions[pts] for pts in run.pts], size)


def _check_keyframe(stream: VideoStream, packet: "Packet[Any]") -> None:
    """Raises unless it is a whole I-frame. With intra refresh, a "keyframe" is not one."""
    codec = stream.cctx
    codec.skip_frame = "DEFAULT"
    frames = codec.decode(packet) + codec.decode(None)
    if not frames or frames[0].pict_type != PictureType.I or frames[0].is_corrupt:
        raise InvalidRequest(_OPEN_KEYFRAMES)
