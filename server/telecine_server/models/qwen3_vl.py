"""Qwen3-VL and Qwen3.5: images keep their shape, frames go in pairs, and positions are 3-D."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import linear
from transformers import AutoModel
from transformers.initialization import no_init_weights

from telecine_media.index import FrameIndex
from telecine_server.core import MediaLayout
from telecine_server.models.adapter import (
    IMAGE_AND_VIDEO,
    ChatTemplate,
    ModelAdapter,
    VisionPlanner,
    VisionTower,
    video_metadata,
)
from telecine_server.models.config import ModelConfig
from telecine_server.models.resize import resize_frames
from telecine_server.models.tower import load_tower

_SHAPES_ONLY = {"do_rescale": False, "do_normalize": False}


def load(config: ModelConfig, processor: Any) -> ModelAdapter:
    planner = Qwen3VLPlanner(config, qwen_template(processor), IMAGE_AND_VIDEO)
    return ModelAdapter(config, planner, Qwen3VLTower.load(config, processor))


def qwen_template(processor: Any) -> ChatTemplate:
    return ChatTemplate(
        processor,
        placeholders={"image": processor.image_token, "video": processor.video_token},
        embed_token_ids={"image": processor.image_token_id, "video": processor.video_token_id},
    )


class Qwen3VLPlanner(VisionPlanner):
    def video_layout(
        self, index: FrameIndex, indices: list[int], size: tuple[int, int]
    ) -> MediaLayout:
        videos = self.video_processor
        if len(indices) == 1:  # The processor pads any other odd count itself.
            indices = indices * videos.temporal_patch_size
        # With no data behind the frames, the processor works out only shapes.
        frames = torch.empty(len(indices), 3, *size, dtype=torch.uint8, device="meta")
        processed = videos(
            [frames],
            video_metadata=[video_metadata(index, indices)],
            do_sample_frames=False,
            return_metadata=True,
            input_data_format="channels_first",
            **self._size_limits(len(indices)),
            **_SHAPES_ONLY,
        )
        grid, patch = processed["video_grid_thw"][0], videos.patch_size
        return MediaLayout(
            "video",
            self.processor.replace_video_token(processed, 0),
            {"video": int(grid.prod()) // videos.merge_size**2},
            self._pixel_steps(size, (int(grid[1]) * patch, int(grid[2]) * patch)),
            {"video_grid_thw": grid},
            leading_tokens=1,  # vLLM looks for each pair's <|vision_start|>.
        )

    def _size_limits(self, frames: int) -> dict[str, Any]:
        """Returns the video processor's arguments for a video of that many frames."""
        # Left unset, it means False, and the processor prints a warning.
        return {"cap_pixels_per_frame": bool(self.video_processor.cap_pixels_per_frame)}

    def image_layout(self, width: int, height: int) -> MediaLayout:
        images = self.processor.image_processor
        blank = torch.empty(3, height, width, device="meta")
        processed = images(blank, input_data_format="channels_first", **_SHAPES_ONLY)
        grid = processed["image_grid_thw"][0]
        return MediaLayout(
            "image",
            self.processor.replace_image_token(processed, 0),
            {"image": int(grid.prod()) // images.merge_size**2},
            mm_kwargs={"image_grid_thw": grid},
        )


class Qwen3VLTower(VisionTower):
    @classmethod
    def load(cls, config: ModelConfig, processor: Any) -> Self:
        vision = config.hf_config.vision_config
        with no_init_weights():
            module = cls._new_module(vision)
        digest = load_tower(nn.ModuleDict({"visual": module}), config, processor, vision.num_heads)
        patch_embed_as_product(module)
        # Each embedding is followed by its deepstack features, for the model's first layers.
        levels = 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())
        width = vision.out_hidden_size * levels
        tower = cls(config, processor, module, width, {"image": digest, "video": digest})
        tower.run_module  # noqa: B018  Checks its kernels now, and not in the first request.
        return tower

    @cached_property
    def run_module(self) -> Callable[..., torch.Tensor]:
        """Takes patches and their grid. Returns the tokens, then any deepstack features."""
        if self.config.device.type != "cuda":
            return partial(plain_forward, self.module)
        from telecine_server.models.qwen_vision import FusedQwenVision  # Needs Triton.

        return FusedQwenVision(self.module)

    @staticmethod
    def _new_module(vision_config: Any) -> Any:
        return AutoModel.from_config(vision_config)

    def image_pixels(self, image: torch.Tensor, layout: MediaLayout) -> torch.Tensor:
        images = self.processor.image_processor
        _, height, width = (layout.mm_kwargs["image_grid_thw"] * images.patch_size).tolist()
        # The processor would separate the channels first, which triples the time of the resize.
        (resized,) = resize_frames(image[None], [(height, width)], images.resample).contiguous()
        processed = images(resized, input_data_format="channels_first", do_resize=False)
        patches: torch.Tensor = processed["pixel_values"]
        return patches[None]

    def tile_pixels(self, layout: MediaLayout) -> int:
        """The tower takes an image as a pair of equal frames."""
        images = self.processor.image_processor
        patches = int(layout.mm_kwargs["image_grid_thw"].prod())
        return int(patches * images.temporal_patch_size * images.patch_size**2)

    def encode(self, pixels: torch.Tensor, layout: MediaLayout) -> torch.Tensor:
        if layout.kind == "image":
            grid = layout.mm_kwargs["image_grid_thw"].tolist()
        else:
            videos = self.processor.video_processor
            pixels, *grid = videos.patchify(
                pixels.transpose(0, 1).contiguous(),
                videos.patch_size,
                videos.merge_size,
                videos.temporal_patch_size,
            )
        return self.run_module(pixels[0], *grid)

    def position_ids(
        self, length: int, media: Sequence[tuple[MediaLayout, NDArray[np.intp]]]
    ) -> torch.Tensor:
        """Returns M-RoPE's time, row and column. Each run starts past the largest before it."""
        runs: list[np.ndarray] = []
        done = 0  # The tokens that have positions so far.
        start = 0  # The position of the next token.
        for layout, embed_positions in media:
            for grid in self._grids(layout):
                count, first = grid.shape[1], int(embed_positions[0])
                runs.append(_text_positions(start, first - done))
                runs.append(grid + start + first - done)
                embed_positions = embed_positions[count:]
                done, start = first + count, runs[-1].max() + 1
        runs.append(_text_positions(start, length - done))
        return torch.from_numpy(np.concatenate(runs, axis=1))

    def _grids(self, layout: MediaLayout) -> list[np.ndarray]:
        """Returns the positions, [3, tokens], within each unbroken run of embeddings."""
        pairs, height, width = layout.mm_kwargs[f"{layout.kind}_grid_thw"].tolist()
        merge = self.processor.video_processor.merge_size
        shape = 1, height // merge, width // merge
        return [np.indices(shape).reshape(3, -1) for _ in range(pairs)]


def patch_embed_as_product(module: Any) -> None:
    """The convolution's stride is its size, and as a matrix product it is many times faster."""
    conv = module.patch_embed.proj
    module.patch_embed.forward = lambda rows: linear(rows, conv.weight.flatten(1), conv.bias)


def plain_forward(module: Any, patches: torch.Tensor, *grid: int) -> torch.Tensor:
    """Runs transformers' own forward pass."""
    output = module(patches, torch.tensor([grid], device=patches.device))
    deepstack = getattr(output, "deepstack_features", ())
    return torch.cat([output.pooler_output, *deepstack], dim=1)


def _text_positions(start: int, count: int) -> np.ndarray:
    return np.tile(np.arange(start, start + count), (3, 1))
