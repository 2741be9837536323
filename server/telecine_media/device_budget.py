"""How much of the GPU's memory decoding may take."""

from typing import NamedTuple

_MIB = 2**20


class DeviceBudget(NamedTuple):
    """In bytes."""

    worker: int  # For the GPU decoder's process: its CUDA context, its surfaces and its slots.
    frames: int  # For decoded frames that wait in the server, over all videos together.


# With less than LEAST a GPU decoder is not started, and more than AMPLE would gain it nothing.
LEAST = DeviceBudget(640 * _MIB, 128 * _MIB)
AMPLE = DeviceBudget(1536 * _MIB, 1024 * _MIB)
