"""The `nvdec` decoder: FFmpeg on an NVIDIA GPU's video engines. Frames stay on the device."""

import ctypes

from av.codec.hwaccel import HWAccel
from av.video.frame import VideoFrame

from telecine_server.decode.decoder import Frame
from telecine_server.decode.index import Track
from telecine_server.decode.pyav.runs import RunDecoder
from telecine_server.errors import InvalidRequest

# Each worker holds a CUDA context of several hundred megabytes.
_WORKERS = 4
# What every NVDEC from Ampere on decodes.
_CODECS = ("h264", "hevc", "vp9")
_PIXEL_FORMATS = ("yuv420p", "yuvj420p")
_SIDES = range(144, 4097, 2)
_FULL_RANGE = 2  # AVCOL_RANGE_JPEG


class NvdecDecoder(RunDecoder):
    colour_route = "nv12-torch"

    def __init__(self) -> None:
        # FFmpeg refuses a primary context that torch set up, so torch is imported only once a
        # frame has been decoded.
        super().__init__(HWAccel("cuda", allow_software_fallback=False, is_hw_owned=True))

    @staticmethod
    def worker_count() -> int:
        return _WORKERS

    @staticmethod
    def missing_from_host() -> str | None:
        try:
            ctypes.CDLL("libnvcuvid.so.1")
        except OSError:
            return "it needs an NVIDIA driver with libnvcuvid.so.1"
        return None

    @staticmethod
    def refusal(track: Track) -> str | None:
        if track.codec not in _CODECS or track.pixel_format not in _PIXEL_FORMATS:
            return f"does not decode {track.codec} in {track.pixel_format}"
        if track.stored_width not in _SIDES or track.stored_height not in _SIDES:
            return f"does not decode frames of {track.stored_width}x{track.stored_height}"
        return None

    def convert(self, frame: VideoFrame, track: Track) -> Frame:
        from torch.utils.dlpack import from_dlpack

        from telecine_server.decode.colour import nv12_to_rgb

        if (frame.width, frame.height) != (track.stored_width, track.stored_height):
            raise InvalidRequest("nvdec does not decode a video whose size changes part-way")
        # PyAV takes no stream. FFmpeg and torch both use the default one, which orders their work.
        luma, chroma = (from_dlpack(plane.__dlpack__()) for plane in frame.planes)
        rgb = nv12_to_rgb(luma, chroma, frame.colorspace, frame.color_range == _FULL_RANGE)
        return rgb.rot90(track.quarter_turns)
