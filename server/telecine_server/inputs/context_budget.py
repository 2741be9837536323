"""Finds the frame count or pixel budget with which a video would fit the model's context."""

from collections.abc import Callable
from dataclasses import replace

from telecine_media.frame_sampling import FrameSampling
from telecine_proto import pb
from telecine_server.errors import UserFacingError
from telecine_server.models.family import Family

Length = Callable[[FrameSampling], int]  # A video's tokens under that sampling.

_TEXT_TOKENS = 1024  # For a question and its answer.


def room_for_video(family: Family) -> int | None:
    """From the checkpoint's own context, so that it is the same on every card."""
    if not (context := family.context_length):
        return None
    # vLLM lengthens the context by these kinds of scaling, as for LLaVA-NeXT-Video.
    rope = getattr(family.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic"):
        context = int(context * rope["factor"])
    return context - min(_TEXT_TOKENS, context // 4)


def frames_that_fit(sampling: FrameSampling, length: Length, room: int, too_many: int) -> int:
    """The most frames, or 0 if not even one fits."""
    counted = replace(sampling, fps=None, times=())
    return _largest(lambda n: length(replace(counted, frame_count=n)) <= room, too_many)


def what_would_fit(
    sampling: FrameSampling, frames: pb.FramePlan, length: Length, room: int
) -> list[str]:
    advice = []
    if count := frames_that_fit(sampling, length, room, len(frames.timestamps)):
        advice.append(f"{count} frames")
    side = int((frames.height * frames.width) ** 0.5)
    if side := _largest(lambda n: length(replace(sampling, max_pixels=n**2)) <= room, side):
        advice.append(f"max_pixels {side**2}")
    return advice


def _largest(fits: Callable[[int], bool], limit: int) -> int:
    """Below the limit, or 0. The result always fits, even if a smaller number does not."""
    low, high = 0, limit
    while high - low > 1:
        middle = (low + high) // 2
        try:
            low, high = (middle, high) if fits(middle) else (low, middle)
        except UserFacingError:
            high = middle
    return low
