"""What to ask."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeAlias

DEFAULT_SERVER = "127.0.0.1:50051"


@dataclass(frozen=True)
class MediaId:
    """A file that the server already has, by the BLAKE3 hash of its bytes."""

    id: str


@dataclass(frozen=True)
class ServerPath:
    """A file under one of the server's media roots: absolute, or relative to a root."""

    path: str


# Uploaded when first used, unless the server has the same bytes.
LocalFile: TypeAlias = str | os.PathLike[str] | zipfile.Path
Source: TypeAlias = LocalFile | MediaId | ServerPath


@dataclass(frozen=True)
class Image:
    source: Source


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to pick a video's frames. Times are in seconds after its first frame."""

    fps: float | None = None
    rule: str = "even"
    """How a frame count is spread: "even", or "video-mme" for that benchmark's official rule."""
    times: Sequence[float] = ()
    start: float = 0.0
    end: float | None = None
    max_pixels: int | None = None
    """A larger frame is shrunk to this many pixels before the model's own resizing."""
    keyframes: bool = False
    """Take the nearest keyframes, which is faster and changes what the model sees."""
    square_pixels: bool = False


@dataclass(frozen=True)
class Video(Sampling):
    """With no `frames`, `fps` or `times`, the model's own processor picks the frames."""

    source: Source
    frames: int | None = None
    """How many frames to take; with `fps`, at most."""


Part: TypeAlias = str | Image | Video


@dataclass(frozen=True)
class Message:
    content: str | Sequence[Part]
    role: Literal["user", "assistant", "system"] = "user"

    @property
    def parts(self) -> Sequence[Part]:
        return [self.content] if isinstance(self.content, str) else self.content


@dataclass(frozen=True)
class Query:
    messages: Sequence[Message]
    _: KW_ONLY
    choices: Sequence[str] = ()
    """Replies to choose among, in place of generating text."""
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    """The answer ends just before the first of these to appear."""
    logprobs: int | None = None
    """Return each token's log-probability, with this many of the likeliest tokens."""
    thinking: bool | None = None
    """Whether a model that can think does so first. None leaves it to the chat template."""
    template_options: Mapping[str, str | float | bool] = field(default_factory=dict)
    return_prompt_token_ids: bool = False

    @property
    def sources(self) -> list[Source]:
        """Its images' and videos' files, in order."""
        parts = (part for message in self.messages for part in message.parts)
        return [part.source for part in parts if isinstance(part, Image | Video)]
