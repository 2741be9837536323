"""Divides the GPU's memory at start-up, once the tower and the decoders have been loaded."""

from typing import NamedTuple

from telecine_server.errors import CannotStart
from telecine_server.limits import DECODING_AT_ONCE, READ_AHEAD_BYTES

_GIB = 2**30
_TOWER = 5 * _GIB // 2  # The activations of one chunk, or of Qwen's largest image.
_DECODERS = DECODING_AT_ONCE * READ_AHEAD_BYTES + _GIB // 2  # Frames, and NVDEC's own surfaces.
_SPEECH = 3 * _GIB  # The largest Whisper. On a small card it runs on the CPU.
_SMALL_CARD = 36 * _GIB
_SPARE = _GIB  # vLLM's CUDA context, which it does not count, and fragmentation.


class Shares(NamedTuple):
    """In bytes."""

    vllm: int
    tower: int
    decoders: int
    cache: int
    speech: int
    spare: int

    def __str__(self) -> str:
        return ", ".join(f"{name} {size / _GIB:.1f} GiB" for name, size in self._asdict().items())


def divide(free: int, total: int, cache: int, runs_tower: bool) -> Shares:
    speech = _SPEECH if total > _SMALL_CARD else 0
    others = _TOWER * runs_tower, _DECODERS, cache, speech, _SPARE
    shares = Shares(free - sum(others), *others)
    if shares.vllm < _GIB:
        raise CannotStart(
            f"{free / _GIB:.1f} GiB of free GPU memory is too little, as it would leave {shares}: "
            "free some, or lower --device-cache-gb"
        )
    return shares
