"""What a card can decode, and how its decoder's process divides its memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from telecine_media.backends import cuda
from telecine_media.index import Track

MOST_ENGINES = 8

_MIB = 2**20
# An estimate of a context: a fixed part, and a stack for every thread that the card can run.
_CONTEXT_BYTES, _STACK_BYTES = 256 * _MIB, 1024
_SLOTS_SHARE = 1 / 8
_ALLOCATION_UNIT = 2 * _MIB


@dataclass(frozen=True)
class Gpu:
    engines: int
    codecs: Sequence[str]
    slot_bytes: int  # For each engine's slot, which holds one frame on its way to the server.
    decoder_bytes: int  # For all hardware decoders together, at work or kept for reuse.

    @classmethod
    def open(cls, budget: int) -> "Gpu":
        """Create this process's context, and divide what it leaves of the budget."""
        cuda.sleep_while_waiting()
        cuda.use_context()
        if not (codecs := cuda.nvdec_engines()):
            raise cuda.DeviceError("this GPU has no NVDEC engine")
        engines = min(max(codecs.values()), MOST_ENGINES)
        room = budget - _CONTEXT_BYTES - cuda.resident_threads() * _STACK_BYTES
        slot = max(int(room * _SLOTS_SHARE / engines / _ALLOCATION_UNIT), 1) * _ALLOCATION_UNIT
        return cls(engines, list(codecs), slot, room - engines * slot)


def surface_pixels(track: Track) -> int:
    """Of one of NVDEC's surfaces, whose rows are padded and which holds whole blocks."""
    return -(-track.stored_width // 256) * 256 * -(-track.stored_height // 64) * 64


def surface_bytes(track: Track) -> int:
    return surface_pixels(track) * 3 // 2
