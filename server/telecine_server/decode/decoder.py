"""The interface of a video decoder, and the list of them."""

import ctypes
import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from telecine_server.decode.index import Run, Track

if TYPE_CHECKING:
    import torch

# uint8, in host memory or on the GPU. Either upright RGB, [height, width, 3], or the I420 planes
# of the stored picture, [3 * height / 2, width].
Frame: TypeAlias = "NDArray[np.uint8] | torch.Tensor"

# Each is imported only when it is wanted.
DECODERS = {
    "pyav": "telecine_server.decode.pyav.cpu:CpuDecoder",
    "nvdec": "telecine_server.decode.pyav.nvdec:NvdecDecoder",
    "dali": "telecine_server.decode.dali:DaliDecoder",
    "decord": "telecine_server.decode.decord:DecordDecoder",
}
# Decodes whatever the others cannot, and is what they are checked against.
REFERENCE = "pyav"
# Preferred first. These give the very same planes, so they can share the runs of one video.
AUTO = ("nvdec", REFERENCE)

# Each holds a CUDA context of several hundred megabytes, and feeds one of an H100's seven engines.
GPU_WORKERS = 7
_MOST_CPU_WORKERS = 32


class Decoder(ABC):
    """An instance lives in a worker process. The static methods also run in the server."""

    gives_planes: ClassVar[bool] = False
    runs_per_job: ClassVar[int] = 1

    def __init__(self, on_gpu: bool = False) -> None:
        self.on_gpu = on_gpu
        self.frames_decoded = 0

    @staticmethod
    def worker_count() -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MOST_CPU_WORKERS)

    @staticmethod
    def missing_from_host() -> str | None:
        """What this host lacks for the decoder to run, if anything, and how to get it."""
        return None

    @staticmethod
    def refusal(track: Track, on_gpu: bool) -> str | None:
        """Why the decoder cannot give this track's frames, if it cannot."""
        return None

    @abstractmethod
    def decode(self, path: str, track: Track, runs: Sequence[Run], planes: bool) -> Iterator[Frame]:
        """Yield the wanted frames in order, and count all that is decoded in `frames_decoded`."""


def decoder_class(name: str) -> type[Decoder]:
    found: type[Decoder] = pkgutil.resolve_name(DECODERS[name])
    return found


def has_nvdec_driver() -> bool:
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        return False
    return True


def format_refusal(track: Track, codecs: Sequence[str], on_gpu: bool) -> str | None:
    """For decoders that are exact for 8-bit 4:2:0 only. The sizes suit every NVDEC since Ampere."""
    if track.codec not in codecs or not track.is_420:
        size = f"{track.stored_width}x{track.stored_height}"
        kind = "interlaced " if track.interlaced else ""
        return f"does not decode {kind}{track.codec} in {track.pixel_format} at {size}"
    if on_gpu and not all(144 <= side <= 4096 for side in (track.width, track.height)):
        return f"does not decode frames of {track.stored_width}x{track.stored_height}"
    return None
