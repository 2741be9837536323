"""SmolVLM2: each frame or image tile is one square picture, and becomes a fixed run of tokens."""

from typing import ClassVar

import torch
from torch import nn
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer
from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size
from transformers.video_utils import VideoMetadata

from telecine_server.decode.index import FrameIndex
from telecine_server.errors import CannotStart
from telecine_server.models.attention import choose_attention
from telecine_server.models.checkpoint import Checkpoint, digest
from telecine_server.models.family import Family, Kind, Layout
from telecine_server.models.pixel_steps import PixelSteps

_PLAIN = (0, 0, 0), (1, 1, 1)


class SmolVLM(Family):
    placeholders: ClassVar[dict[Kind, str]] = {"image": "<image>", "video": "<video>"}
    pixel_code_version = 1

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: str) -> None:
        super().__init__(checkpoint, device, dtype)
        self.visual_token_id = self.processor.image_token_id
        self._images, self._videos = self.processor.image_processor, self.processor.video_processor
        vision = self.config.vision_config
        head_size = vision.hidden_size // vision.num_attention_heads
        attention = choose_attention(device, self.precision.vision, head_size)
        with torch.device("meta"):
            vision_model = SmolVLMVisionTransformer._from_config(
                vision, attn_implementation=attention
            )
            connector = SmolVLMConnector(self.config)
        self._tower = nn.ModuleDict({"vision_model": vision_model, "connector": connector})
        for name, module in self._tower.items():
            try:
                module.load_state_dict(checkpoint.weights(f"model.{name}."), assign=True)
            except RuntimeError as error:
                raise CannotStart(f"{checkpoint.name}'s {name} does not fit its config") from error
        self._tower.to(self.precision.vision).eval()
        parts = vision, self._images, self._videos
        ignored = ("_name_or_path", "transformers_version", "dtype")
        settings = [{k: v for k, v in p.to_dict().items() if k not in ignored} for p in parts]
        self.vision_digest = digest([settings, self.config.scale_factor], self._tower.state_dict())
        self._tower.to(device)

    def pick_frames(self, index: FrameIndex) -> list[int]:
        return [int(frame) for frame in self._videos.sample_frames(_metadata(index))]

    def video_layout(self, index: FrameIndex, indices: list[int], size: tuple[int, int]) -> Layout:
        # The processor looks only at the shapes of these.
        frames = torch.empty(1, len(indices), *size, device="meta")
        inputs = {"pixel_values": frames, "video_metadata": [_metadata(index, indices)]}
        videos, square = self._videos, (self._videos.max_image_size["longest_edge"],) * 2
        factor = videos.rescale_factor if videos.do_rescale else 1
        mean, std = (videos.image_mean, videos.image_std) if videos.do_normalize else _PLAIN
        steps = PixelSteps(
            sizes=(size, get_resize_output_image_size(frames, videos.size["longest_edge"]), square),
            resample=videos.resample,
            scale=tuple(factor / spread for spread in std),
            offset=tuple(-centre / spread for centre, spread in zip(mean, std, strict=True)),
            patch=square,  # The tower's convolution cuts the patches.
        )
        text = self.processor.replace_video_token(inputs, 0)
        return Layout("video", text, len(indices) * self.processor.image_seq_len, steps)

    def image_layout(self, width: int, height: int) -> Layout:
        tiles, rows, columns = self._images.get_number_of_image_patches(height, width)
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        return Layout("image", text, max(tiles, 1) * self.processor.image_seq_len)

    def image_pixels(self, image: torch.Tensor) -> torch.Tensor:
        made = self._images(
            image, return_tensors="pt", do_pad=False, input_data_format="channels_last"
        )
        tiles: torch.Tensor = made.pixel_values[0]
        return tiles

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        pixels = pixels.flatten(0, -4).to(self.device, self.precision.vision)
        patches = self._tower["vision_model"](pixels).last_hidden_state
        tokens: torch.Tensor = self._tower["connector"](patches)
        return tokens.flatten(0, 1)


def _metadata(index: FrameIndex, indices: list[int] | None = None) -> VideoMetadata:
    return VideoMetadata(
        index.frame_count, fps=index.fps, duration=index.duration, frames_indices=indices
    )
