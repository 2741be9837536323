"""The format in which audio passes from a worker to the server: a file of mono samples."""

import numpy as np

SAMPLE_RATE = 16_000
SAMPLE = np.dtype("<i2")
MAX_AUDIO_HOURS = 24
