"""Qwen3-VL and Qwen3.5: pictures keep their shape, frames go in pairs, and positions are 3-D."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import linear
from transformers import AutoModel
from transformers.initialization import no_init_weights

from telecine_media.index import FrameIndex
from telecine_server.encode.host_pixels import resized
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.family import Layout, ModelOptions
from telecine_server.models.tower import TowerFamily
from telecine_server.models.vision import metadata

_SHAPES_ONLY = {"do_rescale": False, "do_normalize": False}


class Qwen3VL(TowerFamily):
    def __init__(self, checkpoint: Checkpoint, device: torch.device, options: ModelOptions) -> None:
        super().__init__(checkpoint, device, options)
        processor, vision = self.processor, self.config.vision_config
        self.placeholders = {"image": processor.image_token, "video": processor.video_token}
        self.visual_token_ids = [processor.image_token_id, processor.video_token_id]
        # Deepstack features, for the language model's first layers, follow each token's own.
        levels = 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())
        self.token_width = vision.out_hidden_size * levels
        with no_init_weights():
            self._tower = self._new_tower()
        self._load_tower(nn.ModuleDict({"visual": self._tower}), vision.num_heads)
        # The convolution's stride is its size, and as a matrix product it is many times faster.
        cut = self._tower.patch_embed.proj
        self._tower.patch_embed.forward = lambda rows: linear(rows, cut.weight.flatten(1), cut.bias)

    def _new_tower(self) -> Any:
        return AutoModel.from_config(self.config.vision_config)

    def video_layout(self, index: FrameIndex, indices: list[int], size: tuple[int, int]) -> Layout:
        if len(indices) == 1:  # The processor pads any other odd count itself.
            indices = indices * self.videos.temporal_patch_size
        # With no data behind the frames, the processor works out only shapes.
        frames = torch.empty(len(indices), 3, *size, dtype=torch.uint8, device="meta")
        made = self.videos(
            [frames],
            video_metadata=[metadata(index, indices)],
            do_sample_frames=False,
            return_metadata=True,
            input_data_format="channels_first",
            **self._size_limits(len(indices)),
            **_SHAPES_ONLY,
        )
        grid, patch = made["video_grid_thw"][0], self.videos.patch_size
        return Layout(
            "video",
            self.processor.replace_video_token(made, 0),
            int(grid.prod()) // self.videos.merge_size**2,
            self._steps(size, (int(grid[1]) * patch, int(grid[2]) * patch)),
            {"video_grid_thw": grid},
            lead=1,  # vLLM looks for each pair's <|vision_start|>.
        )

    def _size_limits(self, frames: int) -> dict[str, Any]:
        """The video processor's arguments for a video of that many frames."""
        # Left unset, it means False, and the processor prints a warning.
        return {"cap_pixels_per_frame": bool(self.videos.cap_pixels_per_frame)}

    def image_layout(self, width: int, height: int) -> Layout:
        blank = torch.empty(3, height, width, device="meta")
        made = self.images(blank, input_data_format="channels_first", **_SHAPES_ONLY)
        grid = made["image_grid_thw"][0]
        text = self.processor.replace_image_token(made, 0)
        tokens = int(grid.prod()) // self.images.merge_size**2
        return Layout("image", text, tokens, fields={"image_grid_thw": grid})

    def image_pixels(self, image: torch.Tensor, layout: Layout) -> torch.Tensor:
        _, height, width = (layout.fields["image_grid_thw"] * self.images.patch_size).tolist()
        # The processor would part the channels first, which triples the time of the same resize.
        (small,) = resized(image[None], [(height, width)], self.images.resample).contiguous()
        made = self.images(small, input_data_format="channels_first", do_resize=False)
        patches: torch.Tensor = made["pixel_values"]
        return patches[None]

    def encode(self, pixels: torch.Tensor, layout: Layout) -> torch.Tensor:
        if layout.kind == "image":
            grid = layout.fields["image_grid_thw"].tolist()
        else:
            videos = self.videos
            pixels, *grid = videos.patchify(
                pixels.transpose(0, 1).contiguous(),
                *(videos.patch_size, videos.merge_size, videos.temporal_patch_size),
            )
        made = self._tower(pixels[0], torch.tensor([grid], device=self.device))
        return torch.cat([made.pooler_output, *getattr(made, "deepstack_features", ())], dim=1)

    def positions(
        self, length: int, visuals: Sequence[tuple[Layout, NDArray[np.intp]]]
    ) -> torch.Tensor:
        """Time, row and column. Each stretch starts one past the largest position before it."""
        stretches, done, start = [], 0, 0
        for layout, places in visuals:
            for grid in self._grids(layout):
                count, first = grid.shape[1], int(places[0])
                text = np.tile(np.arange(start, start + first - done), (3, 1))
                stretches += [text, grid + start + first - done]
                places, done, start = places[count:], first + count, stretches[-1].max() + 1
        stretches.append(np.tile(np.arange(start, start + length - done), (3, 1)))
        return torch.from_numpy(np.concatenate(stretches, axis=1))

    def _grids(self, layout: Layout) -> list[np.ndarray]:
        """The positions, [3, tokens], in each unbroken run of visual tokens."""
        pairs, *sides = layout.fields[f"{layout.kind}_grid_thw"].tolist()
        shape = 1, *(side // self.videos.merge_size for side in sides)
        return [np.indices(shape).reshape(3, -1) for _ in range(pairs)]
