"""What the server knows of any model. On its own, this class serves one that takes only text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoTokenizer

from telecine_media.index import FrameIndex
from telecine_server.errors import InvalidRequest
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.pixel_steps import PixelSteps
from telecine_server.models.precision import choose_precision, configured_dtype

Kind = Literal["image", "video"]
Conversation = list[dict[str, Any]]


@dataclass(frozen=True)
class ModelOptions:
    dtype: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    # Settings of the model's own processors, to use in place of the checkpoint's.
    video: Mapping[str, Any] = field(default_factory=dict)
    image: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Layout:
    """How an image or video appears in the prompt. It is worked out from metadata alone."""

    kind: Kind
    text: str  # What the processor puts in place of the chat template's placeholder.
    tokens: int  # How many of the text's tokens stand for visual embeddings.
    steps: PixelSteps | None = None  # A tower's images have none: its processor does the work.
    # What the language model needs to know of it besides, such as its grid, by vLLM's names.
    fields: Mapping[str, Any] = field(default_factory=dict)
    lead: int = 0  # Tokens before the first visual one that vLLM must count as part of it.
    as_images: int = 0  # For a model that takes no video, how many images stand for this one.


class Family:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, options: ModelOptions) -> None:
        self.checkpoint, self.device, self.options = checkpoint, device, options
        self.config: Any = AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=options.trust_remote_code
        )
        stored = configured_dtype(self.config)
        if not stored and options.dtype == "auto":
            stored = checkpoint.weights_dtype()
        self.stored_dtype = stored
        self.precision = choose_precision(options.dtype, stored, device, checkpoint.model_type)
        # Video settings that telecine puts in place of the checkpoint's. A run records them.
        self.video_overrides: dict[str, Any] = {}
        text = self.config.get_text_config()
        self.context_length: int | None = getattr(text, "max_position_embeddings", None)
        self.modalities: set[Kind] = set()
        # What the chat template writes for each kind of part, where telecine expands that itself.
        self.placeholders: dict[Kind, str] = {}
        self.visual_token_ids: list[int] = []
        self.processor = self._load_processor()
        self.tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)
        if not self.processor.chat_template:
            raise ValueError("it has no chat template, so it is not a model for conversations")

    def _load_processor(self) -> Any:
        return AutoTokenizer.from_pretrained(
            self.checkpoint.folder, trust_remote_code=self.options.trust_remote_code
        )

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        """The chat template's text. Each message's content is a list of parts."""
        joined = [
            {**message, "content": "".join(part["text"] for part in message["content"])}
            for message in conversation
        ]
        text: str = self.processor.apply_chat_template(
            joined, add_generation_prompt=True, tokenize=False, **variables
        )
        return text

    def pick_frames(self, index: FrameIndex) -> list[int]:
        """The frames that the model's own processor would take."""
        raise self._takes_no("video")

    def video_layout(self, index: FrameIndex, indices: list[int], size: tuple[int, int]) -> Layout:
        """`size` is the height and width that frames are to have before the model's resizing."""
        raise self._takes_no("video")

    def image_layout(self, width: int, height: int) -> Layout:
        raise self._takes_no("image")

    def length_of(self, layout: Layout) -> int:
        """The tokens that it adds to a prompt, with its timestamps and marks."""
        text = layout.text
        for name in self.tokenizer.convert_ids_to_tokens(self.visual_token_ids):
            text = text.replace(name, "")
        return layout.tokens + len(self.tokenizer.encode(text, add_special_tokens=False))

    def _takes_no(self, kind: Kind) -> InvalidRequest:
        return InvalidRequest(f"{self.checkpoint.name} takes no {kind}s")
