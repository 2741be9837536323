"""Opens a user's file with FFmpeg, and turns FFmpeg's failures into errors for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.packet import Packet
from av.stream import Discard
from av.video.stream import VideoStream

from telecine_media._heartbeat import with_heartbeat
from telecine_media.backends.pyav.integrity import identify_non_video
from telecine_media.errors import InvalidRequest, OverLimit
from telecine_media.limits import MAX_FILE_FRAMES, MAX_PIXELS

# Playlists and concat lists are left out: they would have FFmpeg open other files or hosts.
_CONTAINERS = "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,gif,ogg,asf,ivf,h264,hevc,yuv4mpegpipe"
# FFmpeg's hundreds of rare decoders are its least tested code. Only these are allowed.
_VIDEO_DECODERS = (
    "h264,hevc,vvc,vp8,vp9,av1,libdav1d,mpeg1video,mpeg2video,mpeg4,msmpeg4,msmpeg4v2,wmv1,wmv2,wmv3,"
    "vc1,h263,flv,vp6f,theora,mjpeg,gif,png,prores,dnxhd,dvvideo,cfhd,ffv1,huffyuv,ffvhuff,utvideo,"
    "qtrle,rawvideo"
)
_AUDIO_DECODERS = (
    "aac,aac_latm,mp3float,mp3,mp2,mp2float,opus,libopus,vorbis,flac,alac,ac3,eac3,dca,truehd,wmav2,"
    "wmapro,amrnb,amrwb,pcm_u8,pcm_s16le,pcm_s16be,pcm_s24le,pcm_s24be,pcm_s32le,pcm_f32le,pcm_alaw,"
    "pcm_mulaw,pcm_bluray"
)
_DECODERS = f"{_VIDEO_DECODERS},{_AUDIO_DECODERS}"


def open_container(path: str) -> InputContainer:
    try:
        return av.open(
            f"file:{path}",
            container_options={
                "format_whitelist": _CONTAINERS,
                "protocol_whitelist": "file",
                "codec_whitelist": _DECODERS,
            },
            options={"max_pixels": str(MAX_PIXELS)},
        )
    except (av.FileNotFoundError, av.PermissionError) as error:
        raise InvalidRequest(f"the file cannot be opened: {error.strerror}") from error
    except av.FFmpegError as error:
        if what := identify_non_video(path):
            raise InvalidRequest(f"not a readable video: the file is {what}") from error
        raise InvalidRequest(
            "not a readable video: the file is incomplete, or not MP4, MOV, MKV, WebM, AVI, FLV, "
            "MPEG-TS or another supported format"
        ) from error


def check_codec(stream: VideoStream | AudioStream) -> None:
    name = stream.cctx.name if stream.cctx else "unknown"
    if name not in _DECODERS.split(","):
        raise InvalidRequest(f"the {stream.type} codec ({name}) is not supported")


def demux(container: InputContainer, stream: Any) -> "Iterator[Packet[Any]]":
    for count, packet in enumerate(with_heartbeat(container.demux(stream))):
        if count > MAX_FILE_FRAMES:
            raise OverLimit(f"the video has over {MAX_FILE_FRAMES} frames")
        yield packet


def select_stream(container: InputContainer, stream_index: int) -> VideoStream:
    """Returns the stream, and tells the demuxer to skip every other."""
    for other in container.streams:
        if other.index != stream_index:
            other.discard = Discard.all
    stream = container.streams[stream_index]
    assert isinstance(stream, VideoStream)
    return stream


@contextmanager
def translate_ffmpeg_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise InvalidRequest(f"the video cannot be decoded: {error.strerror}") from error
    except IndexError as error:  # From PyAV, when damage makes a new stream appear part-way.
        raise InvalidRequest("the video is damaged: its streams change part-way") from error
