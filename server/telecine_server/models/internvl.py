"""InternVL in transformers' format: each frame or image tile is a square of fixed token count."""

import math
from typing import Any

import torch
from transformers import InternVLModel

from telecine_media.index import FrameIndex
from telecine_server.core import MediaKind, MediaLayout
from telecine_server.models.adapter import (
    DEFAULT_FRAMES,
    IMAGE_AND_VIDEO,
    ChatTemplate,
    ModelAdapter,
    VisionPlanner,
    VisionTower,
)
from telecine_server.models.checkpoint import digest
from telecine_server.models.config import ModelConfig
from telecine_server.models.tower import load_tower

_FEATURE_SETTINGS = (
    "downsample_ratio",
    "projector_hidden_act",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)


def load(config: ModelConfig, processor: Any) -> ModelAdapter:
    hf_config = config.hf_config
    with torch.device("meta"):
        module = InternVLModel(hf_config)
    del module.language_model
    settings = [getattr(hf_config, name) for name in _FEATURE_SETTINGS]
    num_heads = hf_config.vision_config.num_attention_heads
    tower_digest = load_tower(module, config, processor, num_heads, settings, _tiling(config))
    overrides = _image_statistics_for_video(config, processor)
    digests: dict[MediaKind, str] = {
        "image": tower_digest,
        "video": digest([tower_digest, overrides]) if overrides else tower_digest,
    }
    tower = InternVLTower(config, processor, module, hf_config.text_config.hidden_size, digests)
    template = ChatTemplate(
        processor,
        placeholders={"image": processor.image_token, "video": processor.video_token},
        embed_token_ids={"image": processor.image_token_id, "video": processor.image_token_id},
    )
    planner = InternVLPlanner(config, template, IMAGE_AND_VIDEO, overrides)
    return ModelAdapter(config, planner, tower)


def _tiling(config: ModelConfig) -> dict[str, Any]:
    return {"crop_to_patches": config.options.image.get("crop_to_patches", True)}


def _image_statistics_for_video(config: ModelConfig, processor: Any) -> dict[str, Any]:
    """One tower takes images and frames, but InternVL3.5's video config has CLIP's statistics."""
    images, videos = processor.image_processor, processor.video_processor
    return {
        name: getattr(images, name)
        for name in ("image_mean", "image_std")
        if name not in config.options.video
        and tuple(getattr(images, name)) != tuple(getattr(videos, name))
    }


class InternVLPlanner(VisionPlanner):
    def pick_frames(self, index: FrameIndex) -> list[int]:
        videos = self.video_processor
        if videos.fps and not videos.num_frames:
            return self._sample_frames(index, fps=videos.fps)
        return self._sample_frames(index, num_frames=videos.num_frames or DEFAULT_FRAMES)

    def video_layout(
        self, index: FrameIndex, indices: list[int], size: tuple[int, int]
    ) -> MediaLayout:
        frames = torch.empty(1, len(indices), device="meta")
        # The video processor's default size is one that the tower cannot take.
        height, width = self.config.hf_config.vision_config.image_size
        return MediaLayout(
            "video",
            self.processor.replace_video_token({"pixel_values_videos": frames}, 0),
            {"video": len(indices) * self.processor.image_seq_length},
            self._pixel_steps(size, (height, width)),
        )

    def image_layout(self, width: int, height: int) -> MediaLayout:
        images = self.processor.image_processor
        tiles = images.get_number_of_image_patches(height, width, _tiling(self.config))
        text = self.processor.replace_image_token({"num_patches": [tiles]}, 0)
        return MediaLayout("image", text, {"image": tiles * self.processor.image_seq_length})


class InternVLTower(VisionTower):
    def image_pixels(self, image: torch.Tensor, layout: MediaLayout) -> torch.Tensor:
        processed = self.processor.image_processor(
            image, return_tensors="pt", input_data_format="channels_last", **_tiling(self.config)
        )
        tiles: torch.Tensor = processed.pixel_values
        return tiles

    def tile_pixels(self, layout: MediaLayout) -> int:
        return int(math.prod(self.config.hf_config.vision_config.image_size))

    def encode(self, pixels: torch.Tensor, layout: MediaLayout) -> torch.Tensor:
        features = self.module.get_image_features(pixels.flatten(0, -4))
        embeddings: torch.Tensor = features.pooler_output
        return embeddings.flatten(0, 1)
