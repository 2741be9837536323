"""Which frames of a video to take, and at what size. No decoder has a say in this."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from telecine_media.errors import InvalidRequest, OverLimit
from telecine_media.index import FrameIndex, Track
from telecine_media.limits import MAX_FRAMES, MAX_SIDE

Rule = Callable[[FrameIndex], list[int]]


@dataclass(frozen=True)
class FrameSampling:
    """A request's options for picking frames. The protocol's `Video` documents each field."""

    frame_count: int | None = None
    fps: float | None = None
    segment_middles: bool = False
    times: Sequence[float] = ()
    start: float = 0.0
    end: float | None = None
    max_pixels: int | None = None
    snap_to_keyframes: bool = False
    square_pixels: bool = False

    def __post_init__(self) -> None:
        count = self.frame_count
        if count is not None and not 1 <= count <= MAX_FRAMES:
            raise InvalidRequest(f"frame_count must be from 1 to {MAX_FRAMES}, not {count}")
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise InvalidRequest(f"fps must be above 0, not {self.fps}")
        if self.max_pixels is not None and self.max_pixels <= 0:
            raise InvalidRequest("max_pixels must be at least 1")
        if not 0 <= self.start < (math.inf if self.end is None else self.end):
            raise InvalidRequest("start must be at least 0, and before end")
        if len(self.times) > MAX_FRAMES:
            raise InvalidRequest(f"there may be at most {MAX_FRAMES} times")
        if self.times and (count or self.fps):
            raise InvalidRequest("times cannot go with a frame count or fps")
        if self.segment_middles and (self.fps or not count):
            raise InvalidRequest("segment_middles needs a frame count, and no fps")

    def pick(self, index: FrameIndex, default: Rule | None = None) -> list[int]:
        """Returns ascending, distinct frames. Each rule sees only the span from start to end.

        `default` is the model's own rule, which applies when no count, rate or times are given.
        """
        first = index.frames_before(self.start)
        stop = index.frame_count if self.end is None else index.frames_before(self.end)
        if first >= stop:
            raise InvalidRequest(
                f"no frame lies from start to end: the video lasts {index.duration:.3f} s"
            )
        end_pts = int(index.pts[stop]) if stop < index.frame_count else index.track.end_pts
        span = FrameIndex(
            replace(index.track, end_pts=end_pts), index.pts[first:stop], index.keyframes
        )
        if self.times:
            frames = self._at_times(index)
        else:
            frames = [first + frame for frame in self._by_rule(span, default)]
        if self.snap_to_keyframes:
            keyframes = first + np.flatnonzero(np.isin(span.pts, index.keyframes))
            frames = _nearest(keyframes, frames) if len(keyframes) else frames
        frames = sorted(set(frames))
        if len(frames) > MAX_FRAMES:
            raise InvalidRequest(f"that is {len(frames)} frames; the limit is {MAX_FRAMES}")
        return frames

    def _by_rule(self, index: FrameIndex, default: Rule | None) -> list[int]:
        count = self.frame_count
        if self.fps:
            fps = min(self.fps, 1e6)
            if count and round(index.duration * fps, 6) > count:
                return index.spread_in_time(count)
            # A frame is taken if a tick of the rate falls while it is showing.
            edges = np.append(index.pts, index.track.end_pts) - index.pts[0]
            ticks = np.ceil((edges * (fps * index.seconds_per_tick)).round(6))
            return [0, *np.flatnonzero(np.diff(ticks)).tolist()]
        if count and self.segment_middles and count < index.frame_count:
            size = (index.frame_count - 1) / count
            return [(round(size * i) + round(size * (i + 1))) // 2 for i in range(count)]
        if count:
            return index.spread_evenly(count)
        if default is None:
            raise InvalidRequest(
                "with no model to pick the frames, give --frames, --fps or --times"
            )
        return default(index)

    def _at_times(self, index: FrameIndex) -> list[int]:
        end = index.duration if self.end is None else min(self.end, index.duration)
        for time in self.times:
            if not self.start <= time <= end:
                raise InvalidRequest(f"the time {time:g} s is not from {self.start:g} to {end:g} s")
        return index.frames_at(self.times)

    def size(self, track: Track) -> tuple[int, int]:
        """The height and width of an upright frame as the model's processor gets it."""
        height, width = track.stored_height, track.stored_width
        if self.square_pixels:
            width = max(round(width * Fraction(*track.pixel_aspect)), 1)
            if width > MAX_SIDE:
                raise OverLimit(f"square pixels would make frames {width} wide, over {MAX_SIDE}")
        budget = self.max_pixels
        if budget and height * width > budget:
            shrink = math.sqrt(budget / (height * width))
            height = min(max(int(height * shrink), 1), budget)
            width = max(min(int(width * shrink), budget // height), 1)
        return (width, height) if track.quarter_turns % 2 else (height, width)


@dataclass(frozen=True)
class FramePlan:
    """The frames that were picked from a video, and their size."""

    frame_indices: list[int]  # Positions in presentation order, from 0.
    timestamps: list[float]  # Each frame's time, in seconds after the video's first frame.
    frame_count: int  # Of the whole video.
    duration_seconds: float
    width: int  # Of an upright frame, as the model's processor gets it.
    height: int


def plan_frames(index: FrameIndex, indices: Sequence[int], sampling: FrameSampling) -> FramePlan:
    """Describes the frames that `sampling.pick` chose."""
    height, width = sampling.size(index.track)
    return FramePlan(
        frame_indices=list(indices),
        timestamps=index.timestamps(indices),
        frame_count=index.frame_count,
        duration_seconds=index.duration,
        width=width,
        height=height,
    )


def _nearest(candidates: np.ndarray, frames: list[int]) -> list[int]:
    halfway = (candidates[:-1] + candidates[1:]) / 2
    nearest: list[int] = candidates[np.searchsorted(halfway, frames)].tolist()
    return nearest
