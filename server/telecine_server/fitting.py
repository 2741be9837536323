"""Finds the frame count or pixel budget with which a video would fit the model's context."""

from collections.abc import Callable
from dataclasses import replace

from telecine_server.decode.sampling import Sampling
from telecine_server.errors import ServerError
from telecine_server.planning import VideoPlan


def what_would_fit(video: VideoPlan, length: Callable[[Sampling], int], room: int) -> list[str]:
    """`length` gives the video's tokens under another sampling."""

    def fits(sampling: Sampling) -> bool:
        try:
            return length(sampling) <= room
        except ServerError:
            return False

    frames, advice = video.frames, []
    counted = replace(video.sampling, fps=None, times=())
    if count := _largest(lambda n: fits(replace(counted, frame_count=n)), len(frames.timestamps)):
        advice.append(f"{count} frames")
    pixels = frames.height * frames.width
    if budget := _largest(
        lambda n: fits(replace(video.sampling, max_pixels=n**2)), int(pixels**0.5)
    ):
        advice.append(f"max_pixels {budget**2}")
    return advice


def _largest(fits: Callable[[int], bool], limit: int) -> int:
    """Below the limit, or 0. The result always fits, even if a smaller number does not."""
    low, high = 0, limit
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
