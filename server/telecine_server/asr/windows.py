"""Cuts speech into pieces that Whisper takes whole, so that many can be transcribed in one batch.

Whisper makes words up for silence, noise and music, and times the next words from their start. So
a window holds only speech and short pauses.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from telecine_media.audio import SAMPLE_RATE, read_samples
from telecine_server.asr.voice import FRAME

# Frames over the lower probability make up a phrase, which is kept if enough are over the higher.
# Silero's usual 0.5 for the higher lets moments of music through.
_MAYBE_SPEECH, _SPEECH = 0.35, 0.8


def _frames(seconds: float) -> int:
    return int(seconds * SAMPLE_RATE / FRAME)


_WINDOW = _frames(30)
_SHORTEST_SPEECH = _frames(0.2)
_MARGIN = _frames(0.33)  # The detector misses the soft start and end of a word.
_LONGEST_PAUSE = _frames(1.5)  # Besides the margins.
_SEARCHED = _frames(8)
_CUT = _frames(0.16)
_SHORTEST_REST = _frames(2)


class Window(NamedTuple):
    """Up to 30 seconds of audio, and the time at which it starts."""

    start: float
    samples: NDArray[np.float32]

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE


def read_window(audio: BinaryIO, frames: range) -> Window:
    first = frames.start * FRAME
    return Window(first / SAMPLE_RATE, read_samples(audio, first, len(frames) * FRAME))


def plan_windows(probabilities: NDArray[np.float32]) -> list[range]:
    """Gives each window's frames, in order, from the probability that each frame is speech."""
    windows: list[range] = []
    for phrase in _phrases(probabilities):
        start = phrase.start
        follows = windows and start - windows[-1].stop <= _LONGEST_PAUSE
        if follows and phrase.stop - windows[-1].start <= _WINDOW:
            start = windows.pop().start
        while phrase.stop - start > _WINDOW:
            latest = min(start + _WINDOW, phrase.stop - _SHORTEST_REST)
            cut = _likeliest_pause(probabilities, latest - _SEARCHED, latest)
            windows.append(range(start, cut))
            start = cut
        windows.append(range(start, phrase.stop))
    return windows


def sample_evenly(windows: Sequence[range], count: int) -> Counter[range]:
    """Counts the windows at evenly spaced moments of the speech. A long one may hold several."""
    ends = np.cumsum([len(window) for window in windows])
    moments = (np.arange(count) + 0.5) / count * ends[-1]
    return Counter(windows[index] for index in np.searchsorted(ends, moments))


def _phrases(probabilities: NDArray[np.float32]) -> Iterator[range]:
    """Yields each run of speech with its margins, unless it is too short to be a word."""
    voiced = probabilities > _MAYBE_SPEECH
    if not voiced.any():
        return
    widened = np.convolve(voiced, np.ones(2 * _MARGIN + 1, bool))[_MARGIN:-_MARGIN]
    edges = np.flatnonzero(np.diff(widened, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2):
        if np.count_nonzero(probabilities[start:stop] > _SPEECH) >= _SHORTEST_SPEECH:
            yield range(start, stop)


def _likeliest_pause(probabilities: NDArray[np.float32], start: int, stop: int) -> int:
    """The middle of the moment that is least like speech, where a cut seldom splits a word."""
    sums = np.convolve(probabilities[start:stop], np.ones(_CUT), "valid")
    return start + int(sums.argmin()) + _CUT // 2
