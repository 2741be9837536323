"""SmolVLM2: each frame or image tile is one square picture, and becomes a fixed run of tokens."""

from typing import ClassVar

import torch
from torch import nn
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer
from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size
from transformers.video_utils import VideoMetadata

from telecine_server.decode.index import FrameIndex
from telecine_server.errors import CannotStart
from telecine_server.models.checkpoint import Checkpoint, digest
from telecine_server.models.family import Family, Kind, Layout
from telecine_server.models.resize import resize


class SmolVLM(Family):
    placeholders: ClassVar[dict[Kind, str]] = {"image": "<image>", "video": "<video>"}
    pixel_code_version = 1

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: str) -> None:
        super().__init__(checkpoint, device, dtype)
        self.visual_token_id = self.processor.image_token_id
        self._images, self._videos = self.processor.image_processor, self.processor.video_processor
        with torch.device("meta"):
            vision_model = SmolVLMVisionTransformer._from_config(self.config.vision_config)
            connector = SmolVLMConnector(self.config)
        self._tower = nn.ModuleDict({"vision_model": vision_model, "connector": connector})
        for name, module in self._tower.items():
            try:
                module.load_state_dict(checkpoint.weights(f"model.{name}."), assign=True)
            except RuntimeError as error:
                raise CannotStart(f"{checkpoint.name}'s {name} does not fit its config") from error
        self._tower.to(self.precision.vision).eval()
        parts = self.config.vision_config, self._images, self._videos
        ignored = ("_name_or_path", "transformers_version", "dtype")
        settings = [{k: v for k, v in p.to_dict().items() if k not in ignored} for p in parts]
        self.vision_digest = digest([settings, self.config.scale_factor], self._tower.state_dict())
        self._tower.to(device)

    def pick_frames(self, index: FrameIndex) -> list[int]:
        return [int(frame) for frame in self._videos.sample_frames(_metadata(index))]

    def video_layout(self, index: FrameIndex, indices: list[int]) -> Layout:
        # The processor looks only at the shapes of these.
        frames = torch.empty(1, len(indices), index.track.height, index.track.width, device="meta")
        inputs = {"pixel_values": frames, "video_metadata": [_metadata(index, indices)]}
        return Layout(
            "video",
            self.processor.replace_video_token(inputs, 0),
            len(indices) * self.processor.image_seq_len,
            get_resize_output_image_size(frames, self._videos.size["longest_edge"]),
        )

    def image_layout(self, width: int, height: int) -> Layout:
        tiles, rows, columns = self._images.get_number_of_image_patches(height, width)
        side = self._images.max_image_size["longest_edge"]
        return Layout(
            "image",
            self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0),
            max(tiles, 1) * self.processor.image_seq_len,
            (max(rows, 1) * side, max(columns, 1) * side),
        )

    def pixels(self, frames: torch.Tensor, layout: Layout) -> torch.Tensor:
        plain = {"return_tensors": "pt", "do_pad": False, "input_data_format": "channels_first"}
        if layout.kind == "image":
            tiles: torch.Tensor = self._images(frames[0].cpu(), **plain).pixel_values[0]
            return tiles
        if frames.is_cuda:
            return self.device_pixels(frames, layout)
        pixels: torch.Tensor = self._videos([frames], **plain).pixel_values[0]
        return pixels

    def device_pixels(self, frames: torch.Tensor, layout: Layout) -> torch.Tensor:
        """The video processor's steps, keeping its filter on a GPU."""
        videos, side = self._videos, self._videos.max_image_size["longest_edge"]
        for size in layout.pixel_size, (side, side):
            frames = resize(frames, size, videos.resample)
        mean, std = tuple(videos.image_mean), tuple(videos.image_std)
        pixels: torch.Tensor = videos.rescale_and_normalize(
            frames, videos.do_rescale, videos.rescale_factor, videos.do_normalize, mean, std
        )
        return pixels

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        pixels = pixels.to(self.device, self.precision.vision)
        patches = self._tower["vision_model"](pixels).last_hidden_state
        tokens: torch.Tensor = self._tower["connector"](patches)
        return tokens.flatten(0, 1)


def _metadata(index: FrameIndex, indices: list[int] | None = None) -> VideoMetadata:
    return VideoMetadata(
        index.frame_count, fps=index.fps, duration=index.duration, frames_indices=indices
    )
