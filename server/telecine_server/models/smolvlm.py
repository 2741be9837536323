"""SmolVLM2: each frame or image tile is one square picture, and becomes a fixed run of tokens."""

import torch
from torch import nn
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer
from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size

from telecine_media.index import FrameIndex
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.family import Layout, ModelOptions
from telecine_server.models.tower import TowerFamily
from telecine_server.models.vision import metadata


class SmolVLM(TowerFamily):
    def __init__(self, checkpoint: Checkpoint, device: torch.device, options: ModelOptions) -> None:
        super().__init__(checkpoint, device, options)
        self.placeholders = {"image": "<image>", "video": "<video>"}
        self.visual_token_ids = [self.processor.image_token_id]
        self.token_width = self.config.text_config.hidden_size
        vision = self.config.vision_config
        with torch.device("meta"):
            vision_model = SmolVLMVisionTransformer._from_config(vision)
            connector = SmolVLMConnector(self.config)
        self._tower = nn.ModuleDict({"vision_model": vision_model, "connector": connector})
        self._load_tower(self._tower, vision.num_attention_heads, self.config.scale_factor)

    def pick_frames(self, index: FrameIndex) -> list[int]:
        return self._sample_frames(index)

    def video_layout(self, index: FrameIndex, indices: list[int], size: tuple[int, int]) -> Layout:
        # The processor looks only at the shapes of these.
        frames = torch.empty(1, len(indices), *size, device="meta")
        inputs = {"pixel_values": frames, "video_metadata": [metadata(index, indices)]}
        enlarged = get_resize_output_image_size(frames, self.videos.size["longest_edge"])
        side = self.videos.max_image_size["longest_edge"]
        text = self.processor.replace_video_token(inputs, 0)
        tokens = len(indices) * self.processor.image_seq_len
        return Layout("video", text, tokens, self._steps(size, enlarged, (side, side)))

    def image_layout(self, width: int, height: int) -> Layout:
        tiles, rows, columns = self.images.get_number_of_image_patches(height, width)
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        return Layout("image", text, max(tiles, 1) * self.processor.image_seq_len)

    def image_pixels(self, image: torch.Tensor, layout: Layout) -> torch.Tensor:
        made = self.images(
            image, return_tensors="pt", do_pad=False, input_data_format="channels_last"
        )
        tiles: torch.Tensor = made.pixel_values[0]
        return tiles

    def encode(self, pixels: torch.Tensor, layout: Layout) -> torch.Tensor:
        patches = self._tower["vision_model"](pixels.flatten(0, -4)).last_hidden_state
        tokens: torch.Tensor = self._tower["connector"](patches)
        return tokens.flatten(0, 1)
