"""The `nvdec` decoder: FFmpeg on an NVIDIA GPU's video engines. Planes stay on the device."""

from av.codec.hwaccel import HWAccel
from av.video.frame import VideoFrame

from telecine_server.decode.decoder import GPU_WORKERS, Frame, format_refusal, has_nvdec_driver
from telecine_server.decode.index import Track
from telecine_server.decode.pyav.runs import RunDecoder
from telecine_server.errors import InvalidRequest


class NvdecDecoder(RunDecoder):
    def __init__(self) -> None:
        # FFmpeg refuses a primary context that torch set up, so torch is imported only once a
        # frame has been decoded.
        super().__init__(HWAccel("cuda", allow_software_fallback=False, is_hw_owned=True))

    @staticmethod
    def worker_count() -> int:
        return GPU_WORKERS

    @staticmethod
    def missing_from_host() -> str | None:
        if has_nvdec_driver():
            return None
        return (
            "it needs an NVIDIA driver with libnvcuvid.so.1, which a container gets by having "
            "video in NVIDIA_DRIVER_CAPABILITIES"
        )

    @staticmethod
    def refusal(track: Track, on_gpu: bool) -> str | None:
        return format_refusal(track, ("h264", "hevc", "vp9"), on_gpu)

    def convert(self, frame: VideoFrame, track: Track, planes: bool) -> Frame:
        import torch
        from torch.utils.dlpack import from_dlpack

        if (frame.width, frame.height) != (track.stored_width, track.stored_height):
            raise InvalidRequest("nvdec does not decode a video whose size changes part-way")
        # PyAV takes no stream. FFmpeg and torch both use the default one, which orders their work.
        luma, chroma = (from_dlpack(plane.__dlpack__()) for plane in frame.planes)
        return torch.cat([luma, chroma.permute(2, 0, 1).reshape(-1, frame.width)])
