"""Limits on the files that are read, and on the memory and time that decoding takes."""

from typing import NamedTuple

_MIB = 2**20

MAX_FILE_FRAMES = 10_000_000
MAX_FRAMES = 4096
MAX_SIDE = 8192
MAX_PIXELS = MAX_SIDE**2
READ_AHEAD_BYTES = 256 * _MIB
STALL_TIMEOUT_S = 60
IDLE_DECODER_S = 2  # A CPU worker closes a decoder that it has not used for this long.
WORKER_START_TIMEOUT_S = 600


class DeviceBudget(NamedTuple):
    """The bytes of GPU memory that decoding may use."""

    worker: int  # For the GPU decoder's process: its CUDA context, its surfaces and its slots.
    frames: int  # For decoded frames that wait in the server, over all videos together.


# A GPU decoder is not started with less than the minimum, and gains nothing above the maximum.
MIN_DEVICE_BUDGET = DeviceBudget(640 * _MIB, 128 * _MIB)
MAX_DEVICE_BUDGET = DeviceBudget(1536 * _MIB, 1024 * _MIB)
