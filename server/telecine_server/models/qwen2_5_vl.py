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
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.family import Layout, ModelOptions
from telecine_server.models.qwen3_vl import Qwen3VL

_QWENS_FPS = 2  # The processor has no rate of its own, and would take every frame.
_VIDEO_TOKENS = 24576  # The paper's budget for a video (arXiv 2502.13923). The processor has none.
_SIZE_OPTIONS = {"size", "max_pixels", "cap_pixels_per_frame"}


class Qwen25VL(Qwen3VL):
    def __init__(self, checkpoint: Checkpoint, device: torch.device, options: ModelOptions) -> None:
        super().__init__(checkpoint, device, options)
        if not options.video.keys() & _SIZE_OPTIONS:
            context = self.config.text_config.max_position_embeddings
            self.video_overrides["token_budget"] = min(_VIDEO_TOKENS, context * 3 // 4)

    def _new_tower(self) -> Any:
        return Qwen2_5_VisionTransformerPretrainedModel._from_config(self.config.vision_config)

    def pick_frames(self, index: FrameIndex) -> list[int]:
        if self.videos.num_frames:
            return self._sample_frames(index)
        return self._sample_frames(index, fps=self.videos.fps or _QWENS_FPS)

    def _size_limits(self, frames: int) -> dict[str, Any]:
        """Shares the budget among the pairs of frames, unless the user's options set the sizes."""
        videos, given = self.videos, self.options.video
        if not (budget := self.video_overrides.get("token_budget")):
            return super()._size_limits(frames)
        if "max_video_tokens" in given:
            return {"cap_pixels_per_frame": True}  # Without it, the processor ignores that option.
        pairs = math.ceil(frames / videos.temporal_patch_size)
        share = max(budget // pairs, 1) * (videos.patch_size * videos.merge_size) ** 2
        most = min(videos.size.longest_edge, max(share, given.get("min_pixels", 0)))
        size = {"shortest_edge": min(videos.size.shortest_edge, most), "longest_edge": most}
        return super()._size_limits(frames) | {"size": size}

    def video_layout(self, index: FrameIndex, indices: list[int], size: tuple[int, int]) -> Layout:
        layout = super().video_layout(index, indices, size)
        # The processor takes the frames to be spread over the whole video. A stretch's are not.
        gap = (indices[-1] - indices[0]) / (len(indices) - 1) if indices[1:] else index.frame_count
        covered = gap * len(indices)
        if covered + 2 * gap >= index.frame_count:
            covered = index.frame_count
        seconds = self.videos.temporal_patch_size / (len(indices) / covered * index.fps)
        fields = {**layout.fields, "second_per_grid_ts": torch.tensor(seconds)}
        return replace(layout, fields=fields, lead=0)

    def _grids(self, layout: Layout) -> list[np.ndarray]:
        grids = super()._grids(layout)
        seconds = float(layout.fields.get("second_per_grid_ts", 0))
        for number, grid in enumerate(grids):
            grid[0] = int(number * (seconds * self.config.vision_config.tokens_per_second))
        return [np.concatenate(grids, axis=1)]
