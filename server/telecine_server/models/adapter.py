"""A model as the server sees it: a chat template, a layout planner and a vision tower.

Every part is frozen once it is loaded. An architecture's module subclasses the parts that differ.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.video_utils import VideoMetadata

from telecine_media.index import FrameIndex
from telecine_server.core import MediaKind, MediaLayout, Modality, PixelSteps
from telecine_server.errors import InvalidRequest
from telecine_server.models.config import ModelConfig

# For a processor that would take every frame. It is what vLLM's own server takes.
DEFAULT_FRAMES = 32
IMAGE_AND_VIDEO = frozenset[MediaKind]({"image", "video"})
# A processor knows only constant rates. Its rule sees variable-rate video as played at this one.
_PLAYED_FPS = 30
_MAX_PLAYED_FRAMES = 10**6  # Some rules list every frame.
# It reads a frame's time as its number over the rate, so at this rate the number is milliseconds.
_CLOCK_FPS = 1000

Conversation = list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    """Renders a conversation as the model's Hugging Face processor does."""

    processor: Any  # For a model that takes only text, its tokenizer.
    # What the template writes for each kind of part. Empty where vLLM expands the prompt.
    placeholders: Mapping[MediaKind, str] = field(default_factory=dict)
    # The token that each modality's embeddings replace.
    embed_token_ids: Mapping[Modality, int] = field(default_factory=dict)

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        """Returns the prompt's text. Each message's content is a list of parts."""
        text: str = self.processor.apply_chat_template(
            conversation,
            add_generation_prompt=True,
            processor_kwargs={"do_sample_frames": False},
            **variables,
        )
        # The processor would have its tokenizer add the BOS token.
        bos: str | None = self.tokenizer.bos_token
        if bos and self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]:
            return bos + text.removeprefix(bos)
        return text

    def count_tokens(self, layout: MediaLayout) -> int:
        """Returns the tokens that a layout adds to a prompt, with its timestamps and markers."""
        text = layout.text
        for name in self.tokenizer.convert_ids_to_tokens(list(self.embed_token_ids.values())):
            text = text.replace(name, "")
        return layout.num_tokens + len(self.tokenizer.encode(text, add_special_tokens=False))


class TextChatTemplate(ChatTemplate):
    """The template of a model that takes only text, which wants each message as one string."""

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        joined = [
            {**message, "content": "".join(part["text"] for part in message["content"])}
            for message in conversation
        ]
        text: str = self.processor.apply_chat_template(
            joined, add_generation_prompt=True, tokenize=False, **variables
        )
        return text


@dataclass(frozen=True, eq=False)
class LayoutPlanner:
    """Picks frames and lays media out from metadata alone, as the model's processor would.

    This base class serves a model that takes only text, and so refuses all media.
    """

    config: ModelConfig
    template: ChatTemplate
    modalities: frozenset[MediaKind] = frozenset()
    # Video settings that telecine uses in place of the checkpoint's. A run records them.
    video_overrides: Mapping[str, Any] = field(default_factory=dict)

    def pick_frames(self, index: FrameIndex) -> list[int]:
        """Returns the frames that the model's own processor would take."""
        raise self._unsupported("video")

    @property
    def needs_even_times(self) -> bool:
        """Whether the model is told one time between frames, and cannot be told each frame's."""
        return False

    def video_layout(
        self, index: FrameIndex, indices: list[int], size: tuple[int, int]
    ) -> MediaLayout:
        """`size` is the height and width of the frames before the model's own resizing."""
        raise self._unsupported("video")

    def image_layout(self, width: int, height: int) -> MediaLayout:
        raise self._unsupported("image")

    def _unsupported(self, kind: MediaKind) -> InvalidRequest:
        return InvalidRequest(f"{self.config.checkpoint.name} takes no {kind}s")


class VisionPlanner(LayoutPlanner):
    """The base of the planners that ask a Hugging Face image and video processor."""

    @property
    def processor(self) -> Any:
        return self.template.processor

    @property
    def video_processor(self) -> Any:
        """None for a model that takes only images."""
        return getattr(self.processor, "video_processor", None)

    def pick_frames(self, index: FrameIndex) -> list[int]:
        videos = self.video_processor
        if not videos or not (videos.num_frames or videos.fps):
            return index.spread_in_time(DEFAULT_FRAMES)
        return self._sample_frames(index)

    def _sample_frames(self, index: FrameIndex, **rule: float) -> list[int]:
        """Applies the processor's rule, by time where the frame rate varies."""
        if index.has_constant_rate:
            return self._apply_rule(video_metadata(index), rule)
        count = max(min(round(index.duration * _PLAYED_FPS), _MAX_PLAYED_FRAMES), index.frame_count)
        fps = count / index.duration
        played = VideoMetadata(count, fps=fps, duration=index.duration)
        return sorted(set(index.frames_at(frame / fps for frame in self._apply_rule(played, rule))))

    def _apply_rule(self, video: VideoMetadata, rule: Mapping[str, float]) -> list[int]:
        count = video.total_num_frames
        try:
            frames = self.video_processor.sample_frames(video, **rule)
        except (ValueError, ZeroDivisionError):
            if count > (self.video_processor.num_frames or DEFAULT_FRAMES):
                raise
            frames = range(count)  # The video has fewer than the rule asks for.
        return [min(int(frame), count - 1) for frame in frames]

    def _pixel_steps(self, *sizes: tuple[int, int]) -> PixelSteps:
        """Returns resizes to these sizes and then the processor's scaling, with frames whole."""
        videos = self.video_processor
        factor = videos.rescale_factor if videos.do_rescale else 1
        means, stds = (0, 0, 0), (1, 1, 1)
        if videos.do_normalize:
            means = self.video_overrides.get("image_mean", videos.image_mean)
            stds = self.video_overrides.get("image_std", videos.image_std)
        return PixelSteps(
            sizes=sizes,
            resample=videos.resample,
            scale=tuple(factor / std for std in stds),
            offset=tuple(-mean / std for mean, std in zip(means, stds, strict=True)),
            patch=sizes[-1],
        )


def video_metadata(index: FrameIndex, indices: list[int] | None = None) -> VideoMetadata:
    """Describes a video to a processor, so that it finds these frames' true times."""
    if indices and not index.has_constant_rate:
        return VideoMetadata(
            math.ceil(index.duration * _CLOCK_FPS),
            fps=_CLOCK_FPS,
            duration=index.duration,
            frames_indices=[round(time * _CLOCK_FPS) for time in index.timestamps(indices)],
        )
    return VideoMetadata(
        index.frame_count,
        fps=index.fps,
        duration=index.duration,
        frames_indices=list(indices) if indices else None,  # A processor may add to the list.
    )


@dataclass(frozen=True, eq=False)
class VisionTower(ABC):
    """The part of a model that turns pixels into embeddings for its language model."""

    # Part of the cache key. Raise it when a change to the code changes the embeddings.
    pixel_code_version: ClassVar[int] = 1

    config: ModelConfig
    processor: Any
    module: Any
    embedding_width: int
    # Names all that decides the embeddings of given frames, and nothing of the language model.
    digests: Mapping[MediaKind, str]

    @abstractmethod
    def image_pixels(self, image: torch.Tensor, layout: MediaLayout) -> torch.Tensor:
        """Returns the tower's input, as a batch, for an image of [height, width, 3]."""

    @abstractmethod
    def tile_pixels(self, layout: MediaLayout) -> int:
        """Returns the pixels in one tile of an image's batch, or in all of an untiled image."""

    @abstractmethod
    def encode(self, pixels: torch.Tensor, layout: MediaLayout) -> torch.Tensor:
        """Returns [tokens, width] for part of an image's batch, or some of a video's frames."""

    def position_ids(
        self, length: int, media: Sequence[tuple[MediaLayout, NDArray[np.intp]]]
    ) -> torch.Tensor | None:
        """Returns a prompt's position ids for the reference engine, or None if they count up."""
        return None


@dataclass(frozen=True, eq=False)
class ModelAdapter:
    """All that the server needs of one model, apart from the engine that runs it."""

    config: ModelConfig
    planner: LayoutPlanner
    # Set on the fast route. Without one, any frames go to vLLM, which runs the model's own tower.
    tower: VisionTower | None = None

    @property
    def template(self) -> ChatTemplate:
        return self.planner.template

    @property
    def modalities(self) -> frozenset[MediaKind]:
        return self.planner.modalities

    @property
    def passes_frames(self) -> bool:
        """Whether the model is on the general route, where the engine is given frames."""
        return bool(self.modalities) and not self.tower

    def limited_to(self, modalities: Set[str]) -> "ModelAdapter":
        """Returns the same model for an engine that takes only these modalities."""
        kept = frozenset(kind for kind in self.modalities if kind in modalities)
        return replace(self, planner=replace(self.planner, modalities=kept))
