"""Silero's voice activity detector, which tells speech from silence, noise and music."""

import os
from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from telecine_media.audio import read_samples

FRAME = 512  # The detector gives one probability for this many samples: 32 ms.
_CONTEXT = 64  # It also takes this many samples from before each frame.
_BLOCK = 1024 * FRAME


@cache
def _model() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or it reports its use to its maker.
    import onnxruntime

    # Importing silero_vad would set torch to one thread for the whole process.
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])


def voice_probabilities(audio: BinaryIO) -> Iterator[NDArray[np.float32]]:
    """Yields the probability that each frame is speech, for about half a minute at a time."""
    hidden = cell = np.zeros((1, 1, 128), np.float32)
    context, position = np.zeros(_CONTEXT, np.float32), 0
    while len(samples := read_samples(audio, position, _BLOCK)):
        position += len(samples)
        samples = np.concatenate([context, np.pad(samples, (0, -len(samples) % FRAME))])
        frames = sliding_window_view(samples, _CONTEXT + FRAME)[::FRAME].copy()
        context = samples[-_CONTEXT:]
        if samples.any():
            probabilities, hidden, cell = _model().run(
                ["speech_probs", "hn", "cn"], {"input": frames, "h": hidden, "c": cell}
            )
            yield probabilities.reshape(-1)
        else:  # A gap in the audio may last hours.
            yield np.zeros(len(frames), np.float32)
