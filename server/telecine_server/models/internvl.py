"""InternVL in transformers' format: each frame or image tile is a square, and a fixed run."""

import torch
from transformers import InternVLModel

from telecine_media.index import FrameIndex
from telecine_server.models.checkpoint import Checkpoint, digest
from telecine_server.models.family import Kind, Layout, ModelOptions
from telecine_server.models.tower import TowerFamily
from telecine_server.models.vision import DEFAULT_FRAMES

_FEATURE_SETTINGS = (
    "downsample_ratio",
    "projector_hidden_act",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)


class InternVL(TowerFamily):
    def __init__(self, checkpoint: Checkpoint, device: torch.device, options: ModelOptions) -> None:
        super().__init__(checkpoint, device, options)
        self.placeholders = {
            "image": self.processor.image_token,
            "video": self.processor.video_token,
        }
        self.visual_token_ids = [self.processor.image_token_id]
        self.token_width = self.config.text_config.hidden_size
        self._tiling = {"crop_to_patches": options.image.get("crop_to_patches", True)}
        with torch.device("meta"):
            self._tower = InternVLModel(self.config)
        del self._tower.language_model
        settings = [getattr(self.config, name) for name in _FEATURE_SETTINGS]
        heads = self.config.vision_config.num_attention_heads
        self._load_tower(self._tower, heads, settings, self._tiling)
        # One tower takes images and frames, but InternVL3.5's video config has CLIP's statistics.
        self.video_overrides = {
            name: getattr(self.images, name)
            for name in ("image_mean", "image_std")
            if name not in options.video
            and tuple(getattr(self.images, name)) != tuple(getattr(self.videos, name))
        }
        vars(self.videos).update(self.video_overrides)

    def content_digest(self, kind: Kind) -> str:
        if kind == "video" and self.video_overrides:
            return digest([self.vision_digest, self.video_overrides])
        return self.vision_digest

    def pick_frames(self, index: FrameIndex) -> list[int]:
        if self.videos.fps and not self.videos.num_frames:
            return self._sample_frames(index, fps=self.videos.fps)
        return self._sample_frames(index, num_frames=self.videos.num_frames or DEFAULT_FRAMES)

    def video_layout(self, index: FrameIndex, indices: list[int], size: tuple[int, int]) -> Layout:
        frames = torch.empty(1, len(indices), device="meta")
        text = self.processor.replace_video_token({"pixel_values_videos": frames}, 0)
        # The video processor's default size is one that the tower cannot take.
        height, width = self.config.vision_config.image_size
        tokens = len(indices) * self.processor.image_seq_length
        return Layout("video", text, tokens, self._steps(size, (height, width)))

    def image_layout(self, width: int, height: int) -> Layout:
        tiles = self.images.get_number_of_image_patches(height, width, self._tiling)
        text = self.processor.replace_image_token({"num_patches": [tiles]}, 0)
        return Layout("image", text, tiles * self.processor.image_seq_length)

    def image_pixels(self, image: torch.Tensor, layout: Layout) -> torch.Tensor:
        made = self.images(
            image, return_tensors="pt", input_data_format="channels_last", **self._tiling
        )
        tiles: torch.Tensor = made.pixel_values
        return tiles

    def encode(self, pixels: torch.Tensor, layout: Layout) -> torch.Tensor:
        tokens: torch.Tensor = self._tower.get_image_features(pixels.flatten(0, -4)).pooler_output
        return tokens.flatten(0, 1)
