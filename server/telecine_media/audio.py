"""The format in which audio passes from a worker to the server: a file of mono samples."""

from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16_000
SAMPLE = np.dtype("<i2")
MAX_AUDIO_HOURS = 24


def read_samples(audio: BinaryIO, first: int, count: int) -> NDArray[np.float32]:
    """Reads samples as values from -1 to 1. There are fewer than `count` at the file's end."""
    audio.seek(first * SAMPLE.itemsize)
    samples = np.frombuffer(audio.read(count * SAMPLE.itemsize), SAMPLE)
    return (samples / 2**15).astype(np.float32)
