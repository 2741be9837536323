"""The general route: telecine keeps a model's frames, and vLLM runs its processor and tower."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch
from PIL import Image

from telecine_media.index import FrameIndex
from telecine_server.config import MAX_KEPT_FRAME_BYTES
from telecine_server.core import MediaLayout, PixelSteps
from telecine_server.errors import OverLimit
from telecine_server.models.adapter import VisionPlanner, video_metadata

_KEPT_MEASUREMENTS = 1024


class GeneralPlanner(VisionPlanner):
    """Estimates a layout's tokens from blank frames, which serves to refuse what cannot fit."""

    @property
    def needs_even_times(self) -> bool:
        """As for Qwen2.5-VL and the models built on it."""
        return any("second_per_grid" in name for name in self.processor.model_input_names)

    def video_layout(
        self, index: FrameIndex, indices: list[int], size: tuple[int, int]
    ) -> MediaLayout:
        if not self.modalities:
            raise self._unsupported("video")
        count = len(indices)
        if count * size[0] * size[1] * 3 > MAX_KEPT_FRAME_BYTES:
            raise OverLimit(
                f"{count} frames of {size[1]}x{size[0]} are over {MAX_KEPT_FRAME_BYTES >> 30} GiB. "
                f"They would fit with max_pixels {MAX_KEPT_FRAME_BYTES // 3 // count}"
            )
        steps = _resize_only(size)
        if "video" not in self.modalities:
            tokens = count * self._measure(0, size)
            return MediaLayout("video", "", {"video": tokens}, steps, as_images=count)
        described = video_metadata(index, indices)
        if self.needs_even_times and not index.has_constant_rate and count > 1:
            # The processor divides the video's length by the count, to get the time between frames.
            first, last = index.timestamps([indices[0], indices[-1]])
            seconds = (last - first) / (count - 1) * count
            described.total_num_frames = math.ceil(seconds * described["fps"])
        metadata = {name: value for name, value in described.items() if value}
        return MediaLayout("video", "", {"video": self._video_tokens(count, size)}, steps, metadata)

    def image_layout(self, width: int, height: int) -> MediaLayout:
        if "image" not in self.modalities:
            raise self._unsupported("image")
        size = height, width
        return MediaLayout("image", "", {"image": self._measure(0, size)}, _resize_only(size))

    def _video_tokens(self, count: int, size: tuple[int, int]) -> int:
        """Extrapolates from videos of two and four frames."""
        two, four = self._measure(2, size), self._measure(4, size)
        tokens, context = two + (four - two) * (count - 2) // 2, self.config.context_length
        if not context or tokens < context or four <= two:
            return tokens
        # Some processors shrink the frames as their number grows. Try just past the context.
        overflowing = 2 * ((context - two) // (four - two) + 2)
        measured = self._measure(min(count, max(overflowing, 2)), size)
        return measured if measured < context else tokens

    @cached_property
    def _measure(self) -> Callable[[int, tuple[int, int]], int]:
        return lru_cache(_KEPT_MEASUREMENTS)(self._tokens_of_blank)

    def _tokens_of_blank(self, frames: int, size: tuple[int, int]) -> int:
        """Counts the tokens of a video with that many frames, or of an image if `frames` is 0."""
        if frames:
            metadata = {"total_num_frames": frames, "fps": 2, "frames_indices": [*range(frames)]}
            inputs: dict[str, Any] = {
                "videos": [torch.zeros(frames, 3, *size, dtype=torch.uint8)],
                "video_metadata": [metadata],
                "do_sample_frames": False,
            }
        else:
            inputs = {"images": [Image.new("RGB", size[::-1])]}
        part = {"type": "video" if frames else "image"}
        text = self.template.render([{"role": "user", "content": [part]}], {})
        expanded = self.processor(text=[text], add_special_tokens=False, **inputs)["input_ids"][0]
        unexpanded = self.template.tokenizer.encode(text, add_special_tokens=False)
        return len(expanded) - len(unexpanded) + 1


def _resize_only(size: tuple[int, int]) -> PixelSteps:
    return PixelSteps((size,), Image.Resampling.BICUBIC, (1, 1, 1), (0, 0, 0), size)
