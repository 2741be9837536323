"""Opens a user's file with FFmpeg, and words FFmpeg's failures."""

from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Discard
from av.video.stream import VideoStream

from telecine_server.errors import InvalidRequest, ServerError

# Playlists and concat lists are left out: they would have FFmpeg open other files or hosts.
_CONTAINERS = "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,gif,ogg,asf,ivf,h264,hevc,yuv4mpegpipe"


def open_container(path: str, hwaccel: HWAccel | None = None) -> InputContainer:
    try:
        return av.open(
            f"file:{path}",
            container_options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"},
            metadata_errors="replace",
            hwaccel=hwaccel,
        )
    except (av.FileNotFoundError, av.PermissionError) as error:
        raise InvalidRequest(f"the file cannot be opened: {error.strerror}") from error
    except av.FFmpegError as error:
        if hwaccel:  # The file itself has been opened before, to index it.
            raise ServerError(f"the GPU's decoder does not start: {error.strerror}") from error
        raise InvalidRequest(
            "not a readable video: the file is incomplete, or not MP4, MOV, MKV, WebM, AVI, FLV, "
            "MPEG-TS or another supported format"
        ) from error


def read_only(container: InputContainer, stream_index: int) -> VideoStream:
    """The stream, with the demuxer told to pass over every other."""
    for other in container.streams:
        if other.index != stream_index:
            other.discard = Discard.all
    stream = container.streams[stream_index]
    assert isinstance(stream, VideoStream)
    return stream


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise InvalidRequest(f"the video cannot be decoded: {error.strerror}") from error
    except IndexError as error:  # From PyAV, when damage makes a new stream appear part-way.
        raise InvalidRequest("the video is damaged: its streams change part-way") from error
