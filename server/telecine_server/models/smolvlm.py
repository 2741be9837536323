"""SmolVLM2: each frame or image tile is one square, and becomes a fixed number of tokens."""

from typing import Any

import torch
from torch import nn
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer
from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size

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
from telecine_server.models.tower import load_tower


def load(config: ModelConfig, processor: Any) -> ModelAdapter:
    hf_config, vision = config.hf_config, config.hf_config.vision_config
    with torch.device("meta"):
        vision_model = SmolVLMVisionTransformer._from_config(vision)
        connector = SmolVLMConnector(hf_config)
    module = nn.ModuleDict({"vision_model": vision_model, "connector": connector})
    num_heads = vision.num_attention_heads
    digest = load_tower(module, config, processor, num_heads, hf_config.scale_factor)
    width = hf_config.text_config.hidden_size
    tower = SmolVLMTower(config, processor, module, width, {"image": digest, "video": digest})
    template = ChatTemplate(
        processor,
        placeholders={"image": "<image>", "video": "<video>"},
        embed_token_ids={"image": processor.image_token_id, "video": processor.image_token_id},
    )
    return ModelAdapter(config, SmolVLMPlanner(config, template, IMAGE_AND_VIDEO), tower)


class SmolVLMPlanner(VisionPlanner):
    def pick_frames(self, index: FrameIndex) -> list[int]:
        return self._sample_frames(index)

    def video_layout(
        self, index: FrameIndex, indices: list[int], size: tuple[int, int]
    ) -> MediaLayout:
        # The processor looks only at the shape of the frames.
        frames = torch.empty(1, len(indices), *size, device="meta")
        inputs = {"pixel_values": frames, "video_metadata": [video_metadata(index, indices)]}
        enlarged = get_resize_output_image_size(frames, self.video_processor.size["longest_edge"])
        side = self.video_processor.max_image_size["longest_edge"]
        return MediaLayout(
            "video",
            self.processor.replace_video_token(inputs, 0),
            {"video": len(indices) * self.processor.image_seq_len},
            self._pixel_steps(size, enlarged, (side, side)),
        )

    def image_layout(self, width: int, height: int) -> MediaLayout:
        images = self.processor.image_processor
        tiles, rows, columns = images.get_number_of_image_patches(height, width)
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        return MediaLayout("image", text, {"image": max(tiles, 1) * self.processor.image_seq_len})


class SmolVLMTower(VisionTower):
    def image_pixels(self, image: torch.Tensor, layout: MediaLayout) -> torch.Tensor:
        processed = self.processor.image_processor(
            image, return_tensors="pt", do_pad=False, input_data_format="channels_last"
        )
        tiles: torch.Tensor = processed.pixel_values[0]
        return tiles

    def tile_pixels(self, layout: MediaLayout) -> int:
        return int(self.processor.image_processor.max_image_size["longest_edge"] ** 2)

    def encode(self, pixels: torch.Tensor, layout: MediaLayout) -> torch.Tensor:
        patches = self.module["vision_model"](pixels.flatten(0, -4)).last_hidden_state
        embeddings: torch.Tensor = self.module["connector"](patches)
        return embeddings.flatten(0, 1)
