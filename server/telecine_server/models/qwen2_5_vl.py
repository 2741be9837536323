"""Qwen2.5-VL: as Qwen3-VL, but a video is one run of tokens, and its time is in their positions."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from telecine_media.index import FrameIndex
from telecine_server.core import MediaLayout
from telecine_server.models.adapter import IMAGE_AND_VIDEO, ModelAdapter
from telecine_server.models.config import ModelConfig
from telecine_server.models.qwen3_vl import Qwen3VLPlanner, Qwen3VLTower, qwen_template

_DEFAULT_FPS = 2  # Qwen's own rate. The processor has none, and would take every frame.
_VIDEO_TOKENS = 24576  # The paper's budget for a video (arXiv 2502.13923). The processor has none.
_ROUNDING_FRAMES = 2  # How far the rules that space frames evenly may stray.
_SIZE_OPTIONS = {"size", "max_pixels", "cap_pixels_per_frame"}


def load(config: ModelConfig, processor: Any) -> ModelAdapter:
    overrides = {}
    if not config.options.video.keys() & _SIZE_OPTIONS:
        context = config.hf_config.text_config.max_position_embeddings
        overrides["token_budget"] = min(_VIDEO_TOKENS, context * 3 // 4)
    planner = Qwen25VLPlanner(config, qwen_template(processor), IMAGE_AND_VIDEO, overrides)
    return ModelAdapter(config, planner, Qwen25VLTower.load(config, processor))


class Qwen25VLPlanner(Qwen3VLPlanner):
    def pick_frames(self, index: FrameIndex) -> list[int]:
        if self.video_processor.num_frames:
            return self._sample_frames(index)
        return self._sample_frames(index, fps=self.video_processor.fps or _DEFAULT_FPS)

    def _size_limits(self, frames: int) -> dict[str, Any]:
        """Shares the budget among the pairs of frames, unless the user's options set the sizes."""
        videos, given = self.video_processor, self.config.options.video
        budget = self.video_overrides.get("token_budget")
        if not budget:
            return super()._size_limits(frames)
        if "max_video_tokens" in given:
            return {"cap_pixels_per_frame": True}  # Without it, the processor ignores that option.
        pairs = math.ceil(frames / videos.temporal_patch_size)
        share = max(budget // pairs, 1) * (videos.patch_size * videos.merge_size) ** 2
        most = min(videos.size.longest_edge, max(share, given.get("min_pixels", 0)))
        size = {"shortest_edge": min(videos.size.shortest_edge, most), "longest_edge": most}
        return super()._size_limits(frames) | {"size": size}

    def video_layout(
        self, index: FrameIndex, indices: list[int], size: tuple[int, int]
    ) -> MediaLayout:
        layout = super().video_layout(index, indices, size)
        pair = self.video_processor.temporal_patch_size
        mm_kwargs = dict(layout.mm_kwargs)
        if len(indices) <= pair or _are_evenly_timed(index, indices):
            seconds = pair / (len(indices) / _frames_covered(index, indices) * index.fps)
        else:
            rate = self.config.hf_config.vision_config.tokens_per_second
            times = np.array(index.timestamps(indices[::pair]))
            positions = ((times - times[0]) * rate).round(6).astype(np.int64)
            mm_kwargs["time_positions"] = torch.from_numpy(positions)
            # vLLM starts the next text from this step, which ends at the same last position.
            seconds = float(positions[-1] + 0.5) / (len(positions) - 1) / rate
        mm_kwargs["second_per_grid_ts"] = torch.tensor(seconds)
        return replace(layout, mm_kwargs=mm_kwargs, leading_tokens=0)


def _are_evenly_timed(index: FrameIndex, indices: list[int]) -> bool:
    """Whether one step, which is all that the processor gives, describes the frames' times."""
    even = np.linspace(indices[0], indices[-1], len(indices))
    return index.has_constant_rate and bool(np.abs(even - indices).max() <= _ROUNDING_FRAMES)


def _frames_covered(index: FrameIndex, indices: list[int]) -> float:
    """The processor takes the frames to span the whole video, which is wrong for a part of one."""
    if len(indices) == 1:
        return index.frame_count
    gap = (indices[-1] - indices[0]) / (len(indices) - 1)
    covered = gap * len(indices)
    return index.frame_count if covered + 2 * gap >= index.frame_count else covered


class Qwen25VLTower(Qwen3VLTower):
    @staticmethod
    def _new_module(vision_config: Any) -> Any:
        return Qwen2_5_VisionTransformerPretrainedModel._from_config(vision_config)

    def _grids(self, layout: MediaLayout) -> list[np.ndarray]:
        grids = super()._grids(layout)
        seconds = float(layout.mm_kwargs.get("second_per_grid_ts", 0))
        step = seconds * self.config.hf_config.vision_config.tokens_per_second
        even = [number * step for number in range(len(grids))]
        for grid, position in zip(grids, layout.mm_kwargs.get("time_positions", even), strict=True):
            grid[0] = int(position)
        return [np.concatenate(grids, axis=1)]
