"""What is known of a video without decoding it, and the least decoding that given frames need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

# In seconds. It allows for jitter and rounded timestamps, and no model is told a finer time.
_CONSTANT_RATE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Track:
    """The video stream to decode."""

    stream: int
    codec: str
    pixel_format: str
    stored_width: int
    stored_height: int
    pixel_aspect: tuple[int, int]
    matrix: int  # Its number in ITU-T H.273.
    full_range: bool
    quarter_turns: int  # Anticlockwise, to make a frame upright.
    time_base: tuple[int, int]
    end_pts: int
    # Whether each packet is one frame with its own timestamp. If not, frames are found by counting.
    seekable: bool
    interlaced: bool = False

    @property
    def is_420(self) -> bool:
        """Whether its frames are 8-bit planes with one chroma sample for each 2x2 pixels."""
        even = self.stored_width % 2 == self.stored_height % 2 == 0
        return even and not self.interlaced and self.pixel_format in ("yuv420p", "yuvj420p")

    @property
    def width(self) -> int:
        return self.stored_height if self.quarter_turns % 2 else self.stored_width

    @property
    def height(self) -> int:
        return self.stored_width if self.quarter_turns % 2 else self.stored_height


@dataclass(frozen=True)
class Run:
    """One stretch of decoding, from a keyframe to the last wanted frame after it."""

    indices: list[int]
    pts: list[int]
    # Where to start, best first. The later ones serve when a keyframe turns out not to be one.
    keyframes: list[int]


@dataclass(frozen=True)
class FrameIndex:
    """A video's track, the time of each frame, and its keyframes."""

    track: Track
    pts: NDArray[np.int64]  # Of every frame that is shown, in presentation order.
    keyframes: NDArray[np.int64]  # Their pts, ascending. An edit list may hide the first.

    @property
    def frame_count(self) -> int:
        return len(self.pts)

    @property
    def duration(self) -> float:
        return self._seconds_at(self.track.end_pts)

    @property
    def fps(self) -> float:
        """The average rate."""
        return self.frame_count / self.duration

    @cached_property
    def has_constant_rate(self) -> bool:
        """Whether each frame's number, divided by the average rate, gives its time."""
        times = (self.pts - self.pts[0]) * self.seconds_per_tick
        errors = times - np.arange(self.frame_count) / self.fps
        return bool(np.abs(errors).max() < _CONSTANT_RATE_TOLERANCE)

    def timestamps(self, indices: Sequence[int]) -> list[float]:
        return [self._seconds_at(int(self.pts[index])) for index in indices]

    def _seconds_at(self, pts: int) -> float:
        return float((pts - int(self.pts[0])) * Fraction(*self.track.time_base))

    @property
    def seconds_per_tick(self) -> float:
        return self.track.time_base[0] / self.track.time_base[1]

    def frames_before(self, seconds: float) -> int:
        return int(np.searchsorted(self.pts, self._pts_at(seconds), side="left"))

    def frame_at(self, seconds: float) -> int:
        """The index of the frame that is on screen at this time."""
        return int(np.searchsorted(self.pts, self._pts_at(seconds), side="right")) - 1

    def frames_at(self, times: Iterable[float]) -> list[int]:
        """The frame on screen at each time. One that is held may be given several times."""
        return [self.frame_at(time) for time in times]

    def _pts_at(self, seconds: float) -> float:
        # Rounded, so that a frame's own timestamp finds that frame.
        return int(self.pts[0]) + round(seconds / self.seconds_per_tick, 3)

    def spread_evenly(self, count: int) -> list[int]:
        """Picks `count` frames from the first to the last, or all of them if there are fewer."""
        count = min(count, self.frame_count)
        return [step * (self.frame_count - 1) // max(count - 1, 1) for step in range(count)]

    def spread_in_time(self, count: int) -> list[int]:
        """Picks the frames on screen at `count` even steps from the first frame to the last."""
        if self.has_constant_rate:
            return self.spread_evenly(count)
        (last,) = self.timestamps([self.frame_count - 1])
        return self.frames_at(np.linspace(0, last, count).tolist())

    def span(self, run: Run) -> int:
        """How many frames lie from the run's keyframe to its last wanted frame."""
        first = int(np.searchsorted(self.pts, run.keyframes[0])) if run.keyframes else 0
        return run.indices[-1] - first + 1

    def runs(self, indices: Sequence[int]) -> list[Run]:
        """Groups ascending, distinct frames by the keyframe that their decoding starts from.

        Going by presentation time sends an open GOP's leading frames, which are stored after a
        keyframe but shown before it, to the earlier keyframe that they depend on.
        """

        def keyframes_before(index: int) -> int:
            if not self.track.seekable:
                return 0
            return int(np.searchsorted(self.keyframes, self.pts[index], side="right"))

        runs = []
        for count, group in groupby(indices, keyframes_before):
            wanted = list(group)
            starts = self.keyframes[max(count - 3, 0) : count][::-1]
            runs.append(Run(wanted, self.pts[wanted].tolist(), starts.tolist()))
        return runs
