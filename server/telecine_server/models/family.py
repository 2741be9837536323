"""The interface of a model family, and the list of them."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from transformers import AutoConfig, AutoProcessor

from telecine_server.decode.index import FrameIndex
from telecine_server.errors import CannotStart
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.pixel_steps import PixelSteps
from telecine_server.models.precision import choose_precision

# By the model_type in config.json.
FAMILIES = {"smolvlm": "telecine_server.models.smolvlm:SmolVLM"}

Kind = Literal["image", "video"]


@dataclass(frozen=True)
class Layout:
    """How an image or video appears in the prompt. It is worked out from metadata alone."""

    kind: Kind
    text: str  # What the processor puts in place of the chat template's placeholder.
    tokens: int  # How many of the text's tokens stand for visual embeddings.
    steps: PixelSteps | None = None  # For a video. An image goes through the processor itself.


class Family(ABC):
    # What the chat template writes for each kind of part.
    placeholders: ClassVar[dict[Kind, str]]
    # Part of the cache key. Raise it when a change to the code changes the visual tokens.
    pixel_code_version: ClassVar[int]

    visual_token_id: int
    # Names all that decides the visual tokens of given frames, and nothing of the language model.
    vision_digest: str

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: str) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.config: Any = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self.processor: Any = AutoProcessor.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
        self.precision = choose_precision(dtype, self.config.dtype, device)
        self.hidden_size: int = self.config.get_text_config().hidden_size
        self.context_length: int = self.config.get_text_config().max_position_embeddings

    @abstractmethod
    def pick_frames(self, index: FrameIndex) -> list[int]:
        """The frames that the model's own processor would take."""

    @abstractmethod
    def video_layout(self, index: FrameIndex, indices: list[int], size: tuple[int, int]) -> Layout:
        """`size` is the height and width that frames are to have before the model's resizing."""

    @abstractmethod
    def image_layout(self, width: int, height: int) -> Layout: ...

    @abstractmethod
    def image_pixels(self, image: torch.Tensor) -> torch.Tensor:
        """The tower's input for an image of [height, width, 3]."""

    @abstractmethod
    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        """The visual tokens, [tokens, hidden size]."""


def load_family(name: str, device: torch.device, dtype: str) -> Family:
    checkpoint = Checkpoint(name)
    if checkpoint.model_type not in FAMILIES:
        raise CannotStart(
            f"{name} is a {checkpoint.model_type} model; telecine serves {', '.join(FAMILIES)}"
        )
    checkpoint.fetch_weights()
    try:
        family: Family = pkgutil.resolve_name(FAMILIES[checkpoint.model_type])(
            checkpoint, device, dtype
        )
    except (OSError, ValueError) as error:
        raise CannotStart(f"{name} cannot be loaded: {str(error).splitlines()[0]}") from error
    return family
