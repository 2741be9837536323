"""A model that sees, and its Hugging Face processor."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from telecine_media.index import FrameIndex
from telecine_server.errors import CannotStart
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.family import Conversation, Family, Kind, ModelOptions

# For a processor that would take every frame. It is what vLLM's own server takes.
DEFAULT_FRAMES = 32


class VisionFamily(Family):
    # Part of the cache key. Raise it when a change to the code changes what is cached.
    pixel_code_version = 1
    # Names all that decides what is cached of given frames, and nothing of the language model.
    vision_digest: str

    def __init__(self, checkpoint: Checkpoint, device: torch.device, options: ModelOptions) -> None:
        super().__init__(checkpoint, device, options)
        self.images: Any = self._configured("image", options.image)
        self.videos: Any = self._configured("video", options.video)
        self.modalities = {"image", "video"} if self.videos else {"image"}

    def content_digest(self, kind: Kind) -> str:
        """For the cache key of an image or a video."""
        return self.vision_digest

    def _load_processor(self) -> Any:
        processor = AutoProcessor.from_pretrained(
            self.checkpoint.folder, trust_remote_code=self.options.trust_remote_code
        )
        if not hasattr(processor, "image_processor"):
            raise ValueError("it has no image processor")
        return processor

    def _configured(self, kind: str, options: Mapping[str, Any]) -> Any:
        part: Any = getattr(self.processor, f"{kind}_processor", None)
        if not options:
            return part
        known = {*part.valid_kwargs.__annotations__, *part.to_dict()} if part else set()
        if unknown := options.keys() - known:
            raise CannotStart(f"the model's {kind} processor has no setting {min(unknown)!r}")
        part = type(part).from_dict(part.to_dict() | dict(options))
        setattr(self.processor, f"{kind}_processor", part)
        return part

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        text: str = self.processor.apply_chat_template(
            conversation,
            add_generation_prompt=True,
            processor_kwargs={"do_sample_frames": False},
            **variables,
        )
        # The processor would have its tokenizer add these.
        start: str | None = self.tokenizer.bos_token
        if start and self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]:
            return start + text.removeprefix(start)
        return text

    def pick_frames(self, index: FrameIndex) -> list[int]:
        if not self.videos or not (self.videos.num_frames or self.videos.fps):
            return index.spread_evenly(DEFAULT_FRAMES)
        return self._sample_frames(index)

    def _sample_frames(self, index: FrameIndex, **rule: float) -> list[int]:
        try:
            frames = self.videos.sample_frames(metadata(index), **rule)
        except (ValueError, ZeroDivisionError):
            if index.frame_count > (self.videos.num_frames or DEFAULT_FRAMES):
                raise
            frames = range(index.frame_count)  # The video has fewer than its rule asks for.
        return [min(int(frame), index.frame_count - 1) for frame in frames]


def metadata(index: FrameIndex, indices: list[int] | None = None) -> VideoMetadata:
    return VideoMetadata(
        index.frame_count,
        fps=index.fps,
        duration=index.duration,
        frames_indices=indices and list(indices),  # A processor may add to the list.
    )
