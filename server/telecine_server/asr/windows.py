"""Cuts audio into pieces that Whisper takes whole, so that many can be transcribed in one batch."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from telecine_media.audio import SAMPLE, SAMPLE_RATE

WINDOW = 30 * SAMPLE_RATE
_SEARCHED = 8 * SAMPLE_RATE
_PAUSE = SAMPLE_RATE // 4
_SILENT_PEAK = 0.001  # -60 dB. Given silence, Whisper makes words up.


class Window(NamedTuple):
    """Up to 30 seconds of audio, and the time at which it starts."""

    start: float
    samples: NDArray[np.float32]

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE


def windows(audio: BinaryIO) -> Iterator[Window]:
    """Yields the audio in windows, skipping the silence before each.

    A window ends at the quietest moment of its last seconds, so it seldom cuts a word.
    """
    position = 0
    while True:
        audio.seek(position * SAMPLE.itemsize)
        samples = np.frombuffer(audio.read(WINDOW * SAMPLE.itemsize), SAMPLE) / np.float32(2**15)
        if not len(samples):
            return
        audible = np.abs(samples) > _SILENT_PEAK
        if not audible.any():
            position += len(samples)
            continue
        # Whisper would time the first words from the start of the silence before them.
        silence = int(audible.argmax())
        if silence > _PAUSE:
            position += silence - _PAUSE
            continue
        if len(samples) == WINDOW:
            loudness = np.square(samples[-_SEARCHED:]).reshape(-1, _PAUSE).sum(axis=1)
            pauses_after = int(loudness[::-1].argmin())
            samples = samples[: WINDOW - pauses_after * _PAUSE - _PAUSE // 2]
        yield Window(position / SAMPLE_RATE, samples.astype(np.float32))
        position += len(samples)
