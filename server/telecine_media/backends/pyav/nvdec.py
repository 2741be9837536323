"""The `nvdec` decoder: FFmpeg on an NVIDIA GPU's video engines. Planes stay on the device."""

import time
from contextlib import AbstractContextManager
from typing import Any

from av.codec.context import CodecContext
from av.codec.hwaccel import HWAccel
from av.packet import Packet
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame

from telecine_media.backends import cuda
from telecine_media.backends.gpu import DeviceFrame, Plane, surface_bytes, surface_pixels
from telecine_media.backends.pyav import internals
from telecine_media.backends.pyav.decoder import RunDecoder
from telecine_media.backends.pyav.source import Source, use_source
from telecine_media.errors import InvalidRequest
from telecine_media.index import Track

_MAX_SURFACES = 32  # NVDEC's own limit.
_OTHER_SURFACES = 4  # The one that a frame is mapped to, and FFmpeg's copies of wanted frames.
_CODECS_WITH_STATUS = ("h264", "hevc")  # NVDEC reports damage in no others.
_MAX_IDLE_FILES = 64  # Small videos would use up the file descriptors before the GPU memory.
_POLL_SECONDS = 0.0002
_VP9_SUPERFRAME_MARKER = 0b110
_AV1_FRAME_UNITS = (3, 6)  # OBU_FRAME_HEADER and OBU_FRAME.


class NvdecSource(Source):
    """An open video with a hardware decoder.

    It has a codec context of its own, because the container's would decode AV1 on the CPU.
    """

    def __init__(self, path: str, track: Track, cuda_stream: int) -> None:
        super().__init__(path, track)
        self.cuda_stream = cuda_stream
        self._unchecked: internals.Picture | None = None
        context: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
        hwaccel = HWAccel("cuda", allow_software_fallback=False, options=context, is_hw_owned=True)
        codec, template = CodecContext.create(track.codec, "r", hwaccel), self.stream.cctx
        if not (isinstance(codec, VideoCodecContext) and codec.is_hwaccel):
            raise InvalidRequest(f"this FFmpeg does not decode {track.codec} with NVDEC")
        codec.extradata, codec.thread_count = template.extradata, 1
        codec.width, codec.height = template.width, template.height
        # PyAV presets "cuda", and FFmpeg's AV1 decoder then takes NVDEC to be set up already.
        codec.pix_fmt = track.pixel_format
        # A stream that grew part-way would take more device memory than was set aside.
        codec.options = {"max_pixels": str(surface_pixels(track))}
        internals.set_stream(codec, cuda_stream)
        self._codec = codec

    @property
    def codec(self) -> VideoCodecContext:
        return self._codec

    @property
    def cost(self) -> int:
        return (internals.surface_count(self.codec) + _OTHER_SURFACES) * surface_bytes(self.track)

    def close(self) -> None:
        super().close()
        del self._codec  # This frees the surfaces.

    def flush(self) -> None:
        self.codec.flush_buffers()
        self._unchecked = None

    def decode(self, packet: "Packet[Any] | None", is_wanted: bool = True) -> list[VideoFrame]:
        # A hidden frame would inherit the discard flag, and be lost when a wanted packet shows it.
        if packet and not is_wanted and not _has_hidden_frame(self.track.codec, packet):
            internals.discard(packet)
        frames = self._frames(packet)
        # Each picture is checked once the next is queued, so that the engine always has work.
        if picture := internals.take_picture(self.codec):
            self.frames_decoded += 1
            previous, self._unchecked = self._unchecked, picture
            # If its surface has been reused already, nothing was made from the previous picture.
            if previous and previous != picture and previous.decoder == picture.decoder:
                self._check(previous)
        # Where unreferenced pictures are decoded too, the next one could take this surface.
        if self._unchecked and (frames or not self.can_skip):
            self._check(self._unchecked)
            self._unchecked = None
        return frames

    def _check(self, picture: internals.Picture) -> None:
        """Raises if NVDEC concealed damage in the picture, which FFmpeg never asks."""
        if self.track.codec not in _CODECS_WITH_STATUS:
            return
        while (is_damaged := cuda.is_damaged(*picture)) is None:
            time.sleep(_POLL_SECONDS)
        if is_damaged:
            raise InvalidRequest("the video is damaged: NVDEC met an error in a frame")


class NvdecDecoder(RunDecoder):
    """Decodes on one NVDEC engine, and copies out only the wanted frames."""

    gpu_codecs = "h264", "hevc", "vp9", "av1"
    gpu_layout = "nv12"
    gpu_surfaces = _MAX_SURFACES + _OTHER_SURFACES

    @staticmethod
    def missing_from_host() -> str | None:
        if cuda.has_nvdec_driver():
            return None
        return (
            "it needs an NVIDIA driver with libnvcuvid.so.1, which a container gets by having "
            "video in NVIDIA_DRIVER_CAPABILITIES"
        )

    @staticmethod
    def is_built_for_gpu() -> bool:
        internals.check()
        return True

    @staticmethod
    def conceals_damage(track: Track) -> bool:
        return track.codec not in _CODECS_WITH_STATUS

    def open(self, path: str, track: Track) -> AbstractContextManager[Source]:
        assert self.gpu_cache
        self.gpu_cache.keep_at_most(_MAX_IDLE_FILES)
        return use_source(
            self.gpu_cache,
            path,
            lambda: NvdecSource(path, track, self.stream),
            self.device_bytes(track),
        )

    def convert(self, frame: VideoFrame, source: Source, planes: bool) -> DeviceFrame:
        assert isinstance(source, NvdecSource)
        height, width = source.track.stored_height, source.track.stored_width
        if (frame.height, frame.width) != (height, width):
            raise InvalidRequest("nvdec does not decode a video whose size changes part-way")
        if not (frame.sw_format and frame.sw_format.name == "nv12"):
            raise InvalidRequest("nvdec does not decode a video whose format changes part-way")
        nv12 = [Plane(p.buffer_ptr, p.line_size, width, p.height) for p in frame.planes]
        return DeviceFrame("nv12", height, width, nv12, source.cuda_stream)


def _has_hidden_frame(codec: str, packet: "Packet[Any]") -> bool:
    """Whether a VP9 or AV1 packet holds a frame for a later packet to show.

    A packet shows exactly one frame, so any others in it are hidden.
    """
    if codec == "vp9":
        return bytes(packet)[-1] >> 5 == _VP9_SUPERFRAME_MARKER
    return codec == "av1" and _av1_frame_count(bytes(packet)) > 1


def _av1_frame_count(data: bytes) -> int:
    count = position = 0
    while position < len(data):
        header = data[position]
        if (header >> 3) & 15 in _AV1_FRAME_UNITS:
            count += 1
        if not header & 2:  # With no size field, the unit runs to the end.
            break
        position += 2 if header & 4 else 1  # The header may have an extension byte.
        size = 0
        for place, byte in enumerate(data[position : position + 8]):  # LEB128.
            size |= (byte & 127) << 7 * place
            position += 1
            if byte < 128:
                break
        position += size
    return count
