"""Lays a video out within the model's context, and finds the settings with which one would fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from telecine_media.frame_sampling import FrameSampling, Rule
from telecine_media.index import FrameIndex
from telecine_media.limits import MAX_FRAMES
from telecine_server.core import MediaLayout, VideoPlan
from telecine_server.errors import InvalidRequest, OverLimit, UserFacingError
from telecine_server.models.adapter import ModelAdapter
from telecine_server.models.config import ModelConfig

_TEXT_TOKENS = 1024  # Kept for a question and its answer.


def lay_out_video(
    model: ModelAdapter, index: FrameIndex, sampling: FrameSampling
) -> tuple[list[int], MediaLayout]:
    """Returns the frames and their layout. Only frames that no one chose are thinned to fit."""
    is_chosen = sampling.frame_count or sampling.fps or sampling.times or model.config.options.video
    budget = None if is_chosen else _video_budget(model.config)
    if not budget:
        return _lay_out_exactly(model, index, sampling)
    try:
        indices, layout = _lay_out_exactly(model, index, sampling)
        if model.template.count_tokens(layout) <= budget:
            return indices, layout
        too_many = len(indices)
    except (InvalidRequest, OverLimit):
        # Some models' rules have no upper limit. Any other refusal is raised again below.
        with processor_errors():
            too_many = min(len(model.planner.pick_frames(index)), MAX_FRAMES + 1)

    def thinned(count: int) -> tuple[list[int], MediaLayout]:
        return _lay_out_exactly(model, index, sampling, lambda span: span.spread_in_time(count))

    count = _largest(lambda n: model.template.count_tokens(thinned(n)[1]) <= budget, too_many)
    return thinned(count) if count else _lay_out_exactly(model, index, sampling)


def settings_that_fit(model: ModelAdapter, video: VideoPlan, budget: int) -> list[str]:
    """Returns advice on the frame count and pixel limit that bring the video within the budget."""
    index, sampling, frames = video.index, video.sampling, video.frames
    advice = []

    def count_fits(count: int) -> bool:
        counted = replace(sampling, frame_count=count, fps=None, times=())
        return _length(model, index, counted) <= budget

    count = _largest(count_fits, len(frames.frame_indices))
    if count:
        advice.append(f"{count} frames")

    def side_fits(side: int) -> bool:
        return _length(model, index, replace(sampling, max_pixels=side**2)) <= budget

    side = _largest(side_fits, int((frames.height * frames.width) ** 0.5))
    if side:
        advice.append(f"max_pixels {side**2}")
    return advice


@contextmanager
def processor_errors() -> Iterator[None]:
    """Turns a refusal by the model's Hugging Face processor into the user's error."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(f"the model's processor refuses it: {error}") from error


def _video_budget(config: ModelConfig) -> int | None:
    """Follows from the checkpoint's own context, so that it is the same on every card."""
    context = config.context_length
    if not context:
        return None
    # vLLM lengthens the context by these kinds of scaling, as for LLaVA-NeXT-Video.
    rope = getattr(config.hf_config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic"):
        context = int(context * rope["factor"])
    return context - min(_TEXT_TOKENS, context // 4)


def _lay_out_exactly(
    model: ModelAdapter, index: FrameIndex, sampling: FrameSampling, rule: Rule | None = None
) -> tuple[list[int], MediaLayout]:
    """`rule` takes the place of the model's own."""
    with processor_errors():
        indices = sampling.pick(index, rule or model.planner.pick_frames)
        if not index.has_constant_rate and model.planner.needs_even_times:
            indices = _evenly_timed(index, indices, sampling)
        return indices, model.planner.video_layout(index, indices, sampling.size(index.track))


def _evenly_timed(index: FrameIndex, indices: list[int], sampling: FrameSampling) -> list[int]:
    """Returns as many frames over the same stretch, at even steps. A held frame is repeated."""
    first, last = index.timestamps([indices[0], indices[-1]])
    even = index.frames_at(np.linspace(first, last, len(indices)).tolist())
    if even != indices and (sampling.times or sampling.snap_to_keyframes):
        raise InvalidRequest(
            "this model can be told only evenly spaced times, and those frames are not: "
            "pick them with frames or fps, and without keyframes"
        )
    return even


def _length(model: ModelAdapter, index: FrameIndex, sampling: FrameSampling) -> int:
    _, layout = lay_out_video(model, index, sampling)
    return model.template.count_tokens(layout)


def _largest(fits: Callable[[int], bool], limit: int) -> int:
    """Bisects below the limit. The result is 0, or fits even if a smaller number does not."""
    low, high = 0, limit
    while high - low > 1:
        middle = (low + high) // 2
        try:
            does_fit = fits(middle)
        except UserFacingError:
            does_fit = False
        if does_fit:
            low = middle
        else:
            high = middle
    return low
