"""Any other model that sees: telecine keeps its frames, and vLLM runs its processor and tower."""

from functools import lru_cache
from typing import Any

import torch
from PIL import Image

from telecine_media.index import FrameIndex
from telecine_server.errors import OverLimit
from telecine_server.limits import MAX_KEPT_FRAME_BYTES
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.family import Layout, ModelOptions
from telecine_server.models.pixel_steps import PixelSteps
from telecine_server.models.vision import VisionFamily, metadata


class General(VisionFamily):
    """A layout's tokens are measured on blank pictures, and serve to refuse what cannot fit."""

    vision_digest = "frames"

    def __init__(self, checkpoint: Checkpoint, device: torch.device, options: ModelOptions) -> None:
        super().__init__(checkpoint, device, options)
        self._measure = lru_cache(1024)(self._tokens_of_blank)

    def video_layout(self, index: FrameIndex, indices: list[int], size: tuple[int, int]) -> Layout:
        if not self.modalities:
            raise self._takes_no("video")
        count = len(indices)
        if count * size[0] * size[1] * 3 > MAX_KEPT_FRAME_BYTES:
            raise OverLimit(
                f"{count} frames of {size[1]}x{size[0]} are over {MAX_KEPT_FRAME_BYTES >> 30} GiB. "
                f"They would fit with max_pixels {MAX_KEPT_FRAME_BYTES // 3 // count}"
            )
        steps = _kept_at(size)
        if "video" not in self.modalities:
            return Layout("video", "", count * self._measure(0, size), steps, as_images=count)
        fields = {name: value for name, value in metadata(index, indices).items() if value}
        return Layout("video", "", self._video_tokens(count, size), steps, fields)

    def image_layout(self, width: int, height: int) -> Layout:
        if "image" not in self.modalities:
            raise self._takes_no("image")
        return Layout("image", "", self._measure(0, (height, width)), _kept_at((height, width)))

    def _video_tokens(self, count: int, size: tuple[int, int]) -> int:
        two, four = self._measure(2, size), self._measure(4, size)
        tokens = two + (four - two) * (count - 2) // 2
        if not self.context_length or tokens < self.context_length or four <= two:
            return tokens
        # Some processors shrink the frames as their number grows: see if this one would.
        over = 2 * ((self.context_length - two) // (four - two) + 2)
        measured: int = self._measure(min(count, max(over, 2)), size)
        return measured if measured < self.context_length else tokens

    def _tokens_of_blank(self, frames: int, size: tuple[int, int]) -> int:
        """Of a video with that many frames, or with none, of an image."""
        if frames:
            described = {"total_num_frames": frames, "fps": 2, "frames_indices": [*range(frames)]}
            inputs: dict[str, Any] = {
                "videos": [torch.zeros(frames, 3, *size, dtype=torch.uint8)],
                "video_metadata": [described],
                "do_sample_frames": False,
            }
        else:
            inputs = {"images": [Image.new("RGB", size[::-1])]}
        part = {"type": "video" if frames else "image"}
        text = self.render([{"role": "user", "content": [part]}], {})
        made = self.processor(text=[text], add_special_tokens=False, **inputs)
        unexpanded = self.tokenizer.encode(text, add_special_tokens=False)
        return len(made["input_ids"][0]) - len(unexpanded) + 1


def _kept_at(size: tuple[int, int]) -> PixelSteps:
    return PixelSteps((size,), Image.Resampling.BICUBIC, (1,) * 3, (0,) * 3, size)
