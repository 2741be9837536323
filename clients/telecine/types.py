"""Queries and answers. The .proto documents each field."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from telecine.errors import RequestError

DEFAULT_SERVER = "127.0.0.1:50051"
TLS_SCHEME = "tls://"


@dataclass(frozen=True)
class MediaId:
    """A file that the server already has, by the BLAKE3 hash of its bytes."""

    id: str


@dataclass(frozen=True)
class ServerPath:
    """A file under one of the server's media roots: absolute, or relative to a root."""

    path: str


# Uploaded when first used, unless the server has the same bytes.
type LocalFile = str | os.PathLike[str] | zipfile.Path
type Source = LocalFile | MediaId | ServerPath


@dataclass(frozen=True)
class Image:
    """An image in a message."""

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
    """A video in a message. With no `frames`, `fps` or `times`, the model picks the frames."""

    source: Source
    frames: int | None = None
    """How many frames to take; with `fps`, at most."""


type Part = str | Image | Video


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    content: str | Sequence[Part]
    role: Literal["user", "assistant", "system"] = "user"

    @property
    def parts(self) -> Sequence[Part]:
        return [self.content] if isinstance(self.content, str) else self.content


@dataclass(frozen=True)
class Query:
    """A conversation for the model to answer, and the options for generating the answer."""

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
    cache_salt: str = field(default="", repr=False)
    """A prefill is shared only among queries with the same salt. The default is the client's."""

    @property
    def sources(self) -> list[Source]:
        """The files of its images and videos, in order."""
        parts = (part for message in self.messages for part in message.parts)
        return [part.source for part in parts if isinstance(part, Image | Video)]


# Every option of a Query, with its default. Code that passes options on reads them from here.
QUERY_DEFAULTS = {name: value for name, value in vars(Query([])).items() if name != "messages"}


@dataclass(frozen=True)
class FramePlan:
    """The frames of a video that the model sees, with the video's length and size."""

    frame_indices: list[int]
    timestamps: list[float]
    frame_count: int
    duration_seconds: float
    width: int
    height: int


@dataclass(frozen=True)
class MediaReceipt:
    """What the server did with one image or video."""

    media_id: str
    plan: FramePlan | None
    visual_tokens: int
    visual_cache: str
    """One of "miss", "device", "host" and "disk"."""
    decoder: str


@dataclass(frozen=True)
class Receipt:
    """What an answer cost, in tokens and in time."""

    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    media: list[MediaReceipt]
    stage_seconds: dict[str, float]
    sampler: str
    prompt_token_ids: list[int]


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    text: str
    logprob: float
    likeliest: list["TokenLogprob"]


@dataclass(frozen=True)
class Answer:
    """The model's reply to a Query."""

    text: str
    finish_reason: str
    """Either "stop" or "length"."""
    choice_probabilities: dict[str, float]
    receipt: Receipt
    logprobs: list[TokenLogprob] = field(default_factory=list)
    thinking: str = ""


@dataclass(frozen=True)
class SpeechSegment:
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """The speech in a video, and the model that transcribed it."""

    segments: list[SpeechSegment]
    model: str
    model_digest: str


@dataclass(frozen=True)
class Result:
    """The outcome of one query among many: an answer or an error."""

    index: int
    """The query's position among those given."""
    answer: Answer | None = None
    error: RequestError | None = None


@dataclass(frozen=True)
class ServerInfo:
    """A server's model, engine and device."""

    version: str
    model: str
    model_digest: str
    engine: str
    device: str
    dtype: str
    vision_dtype: str
    max_model_len: int
    decoders: list[str]
    model_revision: str = ""
    modalities: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    library_versions: dict[str, str] = field(default_factory=dict)
    replicas: list[str] = field(default_factory=list)

    def difference(self, other: "ServerInfo") -> str | None:
        """Returns the first differing field that could make two servers answer differently."""
        names = "model_digest", "dtype", "vision_dtype", "options"
        return next((name for name in names if getattr(self, name) != getattr(other, name)), None)
