"""What GPU decoders share: frames in device memory, and the card's limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from telecine_media.backends import cuda
from telecine_media.index import Track

MAX_ENGINES = 8

_MIB = 2**20
# An estimate of a context: a fixed part, and a stack for every thread that the card can run.
_CONTEXT_BYTES, _STACK_BYTES = 256 * _MIB, 1024
_SLOTS_SHARE = 1 / 8
_ALLOCATION_UNIT = 2 * _MIB


# "ycbcr" is 4:4:4, with each pixel's three samples together.
Layout = Literal["i420", "nv12", "ycbcr"]


def frame_bytes(layout: Layout, height: int, width: int) -> int:
    return 3 * height * width // (1 if layout == "ycbcr" else 2)


class Plane(NamedTuple):
    """Rows of samples in device memory, `pitch` bytes apart."""

    address: int
    pitch: int
    width: int  # In bytes.
    rows: int


class DeviceFrame(NamedTuple):
    """A library's frame on the GPU. It is valid until the decoder is asked for the next."""

    layout: Layout
    height: int
    width: int
    planes: Sequence[Plane]
    stream: int  # The copy goes on this stream, after the work that makes the frame.


@dataclass(frozen=True)
class GpuInfo:
    """A card's NVDEC engines and codecs, and the division of the decoder process's memory."""

    engines: int
    codecs: Sequence[str]
    slot_bytes: int  # For each engine's slot, which holds one frame on its way to the server.
    decoder_bytes: int  # For all hardware decoders together, at work or kept for reuse.

    @classmethod
    def open(cls, budget: int) -> "GpuInfo":
        """Creates this process's CUDA context, and divides what it leaves of the budget."""
        cuda.sleep_while_waiting()
        cuda.use_context()
        codecs = cuda.nvdec_engines()
        if not codecs:
            raise cuda.DeviceError("this GPU has no NVDEC engine")
        engines = min(max(codecs.values()), MAX_ENGINES)
        room = budget - _CONTEXT_BYTES - cuda.resident_threads() * _STACK_BYTES
        slot = max(int(room * _SLOTS_SHARE / engines / _ALLOCATION_UNIT), 1) * _ALLOCATION_UNIT
        return cls(engines, list(codecs), slot, room - engines * slot)


def surface_pixels(track: Track) -> int:
    """The pixels in one NVDEC surface, which has padded rows and holds whole blocks."""
    return math.ceil(track.stored_width / 256) * 256 * math.ceil(track.stored_height / 64) * 64


def surface_bytes(track: Track) -> int:
    return surface_pixels(track) * 3 // 2
