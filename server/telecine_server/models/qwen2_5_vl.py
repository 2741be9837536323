"""Qwen2.5-VL: as Qwen3-VL, but a video is one run of tokens, and its time is in their positions."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from telecine_server.decode.index import FrameIndex
from telecine_server.models.family import Layout
from telecine_server.models.qwen3_vl import Qwen3VL

_QWENS_FPS = 2  # The processor has no rate of its own, and would take every frame.


class Qwen25VL(Qwen3VL):
    def _new_tower(self) -> Any:
        return Qwen2_5_VisionTransformerPretrainedModel._from_config(self.config.vision_config)

    def pick_frames(self, index: FrameIndex) -> list[int]:
        if self.videos.num_frames:
            return self._sample_frames(index)
        return self._sample_frames(index, fps=self.videos.fps or _QWENS_FPS)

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
