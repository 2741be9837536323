"""The interface of a video decoder, and the list of them."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from telecine_media.backends import cuda
from telecine_media.backends.decoder_cache import DecoderCache
from telecine_media.backends.gpu import DeviceFrame, GpuInfo, Layout, frame_bytes, surface_bytes
from telecine_media.errors import UserFacingError
from telecine_media.index import Run, Track

# The frames of a job, as they are in the worker.
type Decoded = Generator[NDArray[np.uint8] | DeviceFrame, None, None]

# A decoder's module is imported only when the decoder is used.
DECODERS = {
    "pyav": "telecine_media.backends.pyav.decoder:CpuDecoder",
    "nvdec": "telecine_media.backends.pyav.nvdec:NvdecDecoder",
    "dali": "telecine_media.backends.dali:DaliDecoder",
    "decord": "telecine_media.backends.decord:DecordDecoder",
}
# Decodes whatever the others cannot, and is what they are checked against.
REFERENCE = "pyav"
# Preferred first. These give the very same planes, so they can share the runs of one video.
AUTO = ("nvdec", REFERENCE)

_MAX_CPU_WORKERS = 32
_GPU_SIDES = range(144, 4096 + 1)  # Every NVDEC since Ampere takes these.


class NeedsRestart(UserFacingError):
    """The job can run only in a new process."""


class Decoder(ABC):
    """A video decoder. Each instance serves one thread of a worker.

    The static and class methods also run in the server, so they must not load its library.
    """

    gives_planes: ClassVar[bool] = False  # On the CPU. On the GPU, every decoder does.
    runs_per_job: ClassVar[int] = 1  # On the CPU.
    gpu_codecs: ClassVar[Sequence[str]] = ()
    gpu_layout: ClassVar[Layout] = "i420"
    gpu_surfaces: ClassVar[int] = 0  # The most device memory that a job takes, in surfaces.

    def __init__(self, gpu_cache: DecoderCache | None = None) -> None:
        """`gpu_cache` is given only on the GPU, where the process's threads share it."""
        self.gpu_cache = gpu_cache
        self.stream = cuda.new_stream() if gpu_cache else 0
        self.frames_decoded = 0

    @staticmethod
    def worker_count(cores: int) -> int:
        """How many processes to start on the CPU. The GPU has one, with a thread per engine."""
        return min(cores, _MAX_CPU_WORKERS)

    @staticmethod
    def missing_from_host() -> str | None:
        """What this host lacks for the decoder to run, if anything, and how to get it."""
        return None

    @classmethod
    def may_use_gpu(cls) -> bool:
        return bool(cls.gpu_codecs) and cuda.has_nvdec_driver()

    @staticmethod
    def is_built_for_gpu() -> bool:
        """Whether its library can use a GPU. Only a worker calls this, so it may load that."""
        return True

    @classmethod
    def device_bytes(cls, track: Track) -> int:
        return cls.gpu_surfaces * surface_bytes(track)

    @classmethod
    def why_unsupported(cls, track: Track, gpu: GpuInfo | None) -> str | None:
        """Why the decoder cannot give this track's frames, if it cannot."""
        if not gpu:
            return None
        if reason := why_format_unsupported(track, cls.gpu_codecs):
            return reason
        if track.codec not in gpu.codecs:
            return f"does not decode {track.codec} on this GPU"
        size = f"{track.stored_width}x{track.stored_height}"
        if track.width not in _GPU_SIDES or track.height not in _GPU_SIDES:
            return f"does not decode frames of {size}"
        nbytes = frame_bytes(cls.gpu_layout, track.height, track.width)
        if nbytes > gpu.slot_bytes or cls.device_bytes(track) > gpu.decoder_bytes:
            return f"does not decode frames of {size} in the GPU memory that is left for it"
        return None

    @staticmethod
    def conceals_damage(track: Track) -> bool:
        """Whether it may conceal damage in a frame of this track without reporting it."""
        return False

    def close_idle(self) -> None:  # noqa: B027
        """Frees what it keeps of the files that no job has used lately. Only on the CPU."""

    @abstractmethod
    def decode(self, path: str, track: Track, runs: Sequence[Run], planes: bool) -> Decoded:
        """Yields the wanted frames in order, and counts all decoded frames in `frames_decoded`."""


def decoder_class(name: str) -> type[Decoder]:
    found: type[Decoder] = pkgutil.resolve_name(DECODERS[name])
    return found


def why_format_unsupported(track: Track, codecs: Sequence[str]) -> str | None:
    """Why a decoder that takes only these codecs, in 8-bit 4:2:0, cannot take the track."""
    if track.codec in codecs and track.is_420:
        return None
    size = f"{track.stored_width}x{track.stored_height}"
    kind = "interlaced " if track.interlaced else ""
    return f"does not decode {kind}{track.codec} in {track.pixel_format} at {size}"
