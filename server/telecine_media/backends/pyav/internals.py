"""Reaches through PyAV's objects into FFmpeg's structures, for what PyAV does not expose.

The offsets are those of one PyAV wheel on a 64-bit host. pyproject.toml pins that wheel, `check`
refuses any other, and only the NVDEC worker uses this module.
"""

from ctypes import c_int, c_uint64
from typing import Any, NamedTuple

import av
from av.packet import Packet
from av.video.codeccontext import VideoCodecContext

from telecine_media.errors import CannotStart

_VERSIONS = "19.2.0", (63, 24, 100)  # Of PyAV and its libavcodec.

_PACKET, _CODEC = 32, 24  # In PyAV's objects, the pointers to FFmpeg's.
_PACKET_FLAGS, _DISCARD = 40, 4
_BUFFER_DATA = 8  # In AVBufferRef.
_INTERNAL, _FRAMES_CONTEXT, _DEVICE_CONTEXT = 40, 552, 560  # In AVCodecContext.
_POOL_SIZE = 56  # In AVHWFramesContext.
_CUDA_DEVICE, _STREAM = 16, 8  # In AVHWDeviceContext, and then in AVCUDADeviceContext.
_HWACCEL_DATA = 112  # In AVCodecInternal. It points to an NVDECContext.
_PICTURE_WIDTH, _PICTURE_SURFACE, _DECODER = 0, 8, 4288  # In NVDECContext.


class Picture(NamedTuple):
    """Where NVDEC decodes one picture."""

    decoder: int  # A CUvideodecoder.
    surface: int


def _follow(address: int, *offsets: int) -> int:
    """Reads a chain of pointers. The result is 0 if any of them is null."""
    for offset in offsets:
        if not address:
            break
        address = c_uint64.from_address(address + offset).value
    return address


def check() -> None:
    """Raises unless the installed PyAV is the one that the offsets are for."""
    if (av.__version__, av.library_versions["libavcodec"]) != _VERSIONS:
        raise CannotStart(f"it needs the wheel of PyAV {_VERSIONS[0]}, not {av.__version__}")
    packet: Packet[Any] = Packet(b"\0")
    packet.is_keyframe = True
    discard(packet)
    if not (packet.is_discard and packet.is_keyframe):
        raise CannotStart("this build of PyAV lays out its packets in another way")


def discard(packet: "Packet[Any]") -> None:
    """Makes FFmpeg decode the packet and drop its frame, which NVDEC then never maps."""
    c_int.from_address(_follow(id(packet), _PACKET) + _PACKET_FLAGS).value |= _DISCARD


def set_stream(codec: VideoCodecContext, stream: int) -> None:
    """Makes FFmpeg map and copy frames on this stream. Call it before the first packet."""
    device = _follow(id(codec), _CODEC, _DEVICE_CONTEXT, _BUFFER_DATA, _CUDA_DEVICE)
    c_uint64.from_address(device + _STREAM).value = stream


def surface_count(codec: VideoCodecContext) -> int:
    """How many surfaces the hardware decoder has, or 0 before there is one."""
    frames = _follow(id(codec), _CODEC, _FRAMES_CONTEXT, _BUFFER_DATA)
    return c_int.from_address(frames + _POOL_SIZE).value if frames else 0


def take_picture(codec: VideoCodecContext) -> Picture | None:
    """The last picture that FFmpeg gave to NVDEC, if it has given one since the previous call."""
    nvdec = _follow(id(codec), _CODEC, _INTERNAL, _HWACCEL_DATA)
    decoder = _follow(nvdec, _DECODER, 0)
    if not decoder:
        return None
    width = c_int.from_address(nvdec + _PICTURE_WIDTH)
    if not width.value:
        return None
    width.value = 0  # FFmpeg writes all of the parameters anew for each picture.
    return Picture(decoder, c_int.from_address(nvdec + _PICTURE_SURFACE).value)
