"""A family on the fast path: telecine runs its vision tower, and hands the engine visual tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from telecine_server.models.attention import choose_attention
from telecine_server.models.checkpoint import digest
from telecine_server.models.family import Layout
from telecine_server.models.pixel_steps import PixelSteps
from telecine_server.models.vision import VisionFamily

_PLAIN = (0, 0, 0), (1, 1, 1)
_NOT_SETTINGS = "_name_or_path", "transformers_version", "dtype"


class TowerDoesNotLoad(Exception):
    """Its weights are not the plain ones that its config describes, as when they are quantised."""


class TowerFamily(VisionFamily, ABC):
    token_width: int

    @abstractmethod
    def image_pixels(self, image: torch.Tensor, layout: Layout) -> torch.Tensor:
        """The tower's input for an image of [height, width, 3], as a batch."""

    @abstractmethod
    def encode(self, pixels: torch.Tensor, layout: Layout) -> torch.Tensor:
        """The visual tokens, [tokens, width], for part of an image's batch or a video's frames."""

    def positions(
        self, length: int, visuals: Sequence[tuple[Layout, NDArray[np.intp]]]
    ) -> torch.Tensor | None:
        """For the transformers engine, the prompt's position ids if they do not simply count up."""
        return None

    def _load_tower(self, tower: nn.Module, heads: int, *settings: Any) -> None:
        """Fill each child of `tower` from the weights of that name, and read no others.

        `settings` is whatever decides the tokens besides the vision config and the processors.
        """
        dtype, vision = self.precision.vision, self.config.vision_config
        for name, module in tower.named_children():
            weights = self.checkpoint.weights(f"model.{name}.") or self.checkpoint.weights(
                f"{name}."
            )
            try:
                # Only weights are cast: rotary frequencies must stay in float32.
                module.load_state_dict({k: v.to(dtype) for k, v in weights.items()}, assign=True)
            except RuntimeError as error:
                raise TowerDoesNotLoad(f"its {name} weights do not fit its config") from error
        parts = (part.to_dict() for part in (vision, self.images, self.videos))
        described = [{k: v for k, v in part.items() if k not in _NOT_SETTINGS} for part in parts]
        self.vision_digest = digest([described, *settings], tower.state_dict())
        tower.eval().to(self.device)
        attention = choose_attention(self.device, dtype, vision.hidden_size // heads)
        for module in tower.modules():
            if config := getattr(module, "config", None):
                config._attn_implementation = attention

    def _steps(self, *sizes: tuple[int, int]) -> PixelSteps:
        """The video processor's resizes to these sizes, and its scaling. Frames stay whole."""
        videos = self.videos
        factor = videos.rescale_factor if videos.do_rescale else 1
        mean, std = (videos.image_mean, videos.image_std) if videos.do_normalize else _PLAIN
        return PixelSteps(
            sizes=sizes,
            resample=videos.resample,
            scale=tuple(factor / spread for spread in std),
            offset=tuple(-centre / spread for centre, spread in zip(mean, std, strict=True)),
            patch=sizes[-1],
        )
