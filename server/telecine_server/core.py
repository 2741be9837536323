"""A request, its plan and its result, as plain types that every layer shares.

Each API converts to and from these. The fields that also appear in the .proto are documented there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from telecine_media.frame_sampling import FramePlan, FrameSampling
from telecine_media.index import FrameIndex
from telecine_media.reader import DecodePlan
from telecine_server.config import (
    MAX_CACHE_SALT_LENGTH,
    MAX_LOGPROBS,
    MAX_PARTS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)
from telecine_server.errors import InvalidRequest
from telecine_server.storage.media_file import MediaFile

type Role = Literal["system", "user", "assistant"]
type MediaKind = Literal["image", "video"]
# A kind of embedding in a prompt, by vLLM's name for it. One media item may have several.
type Modality = str
type FinishReason = Literal["stop", "length"]

# The chat template's variable that `Request.thinking` sets.
THINKING_OPTION = "enable_thinking"

_SAMPLING_RANGES = {
    "temperature": (0, 2),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.1, 10),
    "seed": (0, 2**63 - 1),
}


# The request


@dataclass(frozen=True)
class MediaId:
    """A file that the server has, named by the BLAKE3 hash of its bytes."""

    id: str


@dataclass(frozen=True)
class MediaPath:
    """A file under one of the server's media roots."""

    path: str


type MediaSource = MediaId | MediaPath


@dataclass(frozen=True)
class ImagePart:
    source: MediaSource


@dataclass(frozen=True)
class VideoPart:
    source: MediaSource
    sampling: FrameSampling = field(default_factory=FrameSampling)


type MediaPart = ImagePart | VideoPart


@dataclass(frozen=True)
class Message:
    role: Role
    parts: Sequence[str | MediaPart]


@dataclass(frozen=True)
class SamplingParams:
    """How each token is picked. vLLM's class of this name takes the fields as they are."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _SAMPLING_RANGES.items():
            _check_range(name, getattr(self, name), least, most)


@dataclass(frozen=True)
class Request:
    """A conversation, and how to continue it. A malformed one raises InvalidRequest."""

    messages: Sequence[Message]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    choices: Sequence[str] = ()
    thinking: bool | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    return_prompt_token_ids: bool = False
    cache_salt: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        self._check_messages()
        self._check_generation()
        self._check_template_options()
        if self.choices:
            self._check_options_beside_choices()

    @property
    def media_parts(self) -> list[MediaPart]:
        """The images and videos, in prompt order."""
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if not isinstance(part, str)]

    def _check_messages(self) -> None:
        if not self.messages:
            raise InvalidRequest("the query has no messages")
        check_part_count(sum(len(message.parts) for message in self.messages))
        for number, message in enumerate(self.messages, 1):
            if not message.parts:
                raise empty_message(number)

    def _check_generation(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InvalidRequest("max_tokens must be at least 1")
        lengths_fit = all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop)
        if len(self.stop) > MAX_STOPS or not lengths_fit:
            raise InvalidRequest(
                f"stop takes up to {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH} characters"
            )
        _check_range("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        _check_range("the length of cache_salt", len(self.cache_salt), 0, MAX_CACHE_SALT_LENGTH)

    def _check_template_options(self) -> None:
        if THINKING_OPTION in self.template_options:
            raise InvalidRequest(f"set thinking, and not the template option {THINKING_OPTION}")
        for name, value in self.template_options.items():
            if not isinstance(value, str | int | float):
                raise InvalidRequest(
                    f"the template option {name[:80]!r} is no text, number or boolean"
                )

    def _check_options_beside_choices(self) -> None:
        if self.thinking:
            raise InvalidRequest(
                "thinking cannot go with choices, which are read from the first token"
            )
        defaults = vars(SamplingParams(seed=self.sampling.seed))
        unused = [name for name, value in vars(self.sampling).items() if value != defaults[name]]
        if self.stop:
            unused.append("stop")
        if self.logprobs is not None:
            unused.append("logprobs")
        if unused:
            raise InvalidRequest(f"{min(unused)} cannot go with choices: the likeliest is returned")


def check_part_count(count: int) -> None:
    """An API also calls this before it converts the parts, to refuse a huge request quickly."""
    if count > MAX_PARTS:
        raise InvalidRequest(f"the query has {count} parts; the limit is {MAX_PARTS}")


def empty_message(number: int) -> InvalidRequest:
    return InvalidRequest(f"message {number} is empty, or has an empty part")


def _check_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise InvalidRequest(f"{name} must be from {least} to {most}, not {value}")


class UploadChunk(NamedTuple):
    data: bytes
    file_size: int  # Read from an upload's first chunk only.


# The plan


@dataclass(frozen=True)
class PixelSteps:
    """What a model's video processor does to an upright RGB frame."""

    sizes: tuple[tuple[int, int], ...]  # The height and width after each resize.
    resample: int  # Pillow's number for the filter.
    # Each channel's level, from 0 to 255, is then multiplied by its scale and has its offset added.
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    patch: tuple[int, int]  # The tower takes [frames, patches, 3, *patch].


@dataclass(frozen=True, eq=False)
class MediaLayout:
    """How an image or video appears in the prompt."""

    kind: MediaKind
    # What the model's processor puts in place of the chat template's placeholder.
    text: str
    # For each modality, how many of that text's tokens are replaced by embeddings.
    token_counts: Mapping[Modality, int]
    # None for an image on the fast route, where the model's own processor makes the pixels.
    steps: PixelSteps | None = None
    # Other inputs that the language model needs, such as the grid, by vLLM's names for them.
    mm_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Tokens before the first embedding that vLLM must count as part of the placeholder.
    leading_tokens: int = 0
    # For a model that takes no video, the number of images that stand for this video.
    as_images: int = 0

    @property
    def num_tokens(self) -> int:
        """The number of embeddings, of all modalities."""
        return sum(self.token_counts.values())


@dataclass(frozen=True)
class VideoPlan:
    """Which frames of a video are decoded, and by which decoders."""

    index: FrameIndex
    sampling: FrameSampling
    frames: FramePlan
    decode: DecodePlan


@dataclass(frozen=True)
class MediaPlan:
    """All that follows from a file's metadata, before any decoding."""

    file: MediaFile
    # An upper bound: the layout that goes into the prompt after encoding may be shorter.
    layout: MediaLayout
    video: VideoPlan | None = None


# The result


@dataclass(frozen=True)
class Delta:
    """Text of an answer that follows what was sent before."""

    text: str


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    text: str
    logprob: float
    likeliest: Sequence["TokenLogprob"] = ()


@dataclass(frozen=True)
class MediaReceipt:
    """What the server did with one image or video."""

    media_id: str
    plan: FramePlan | None
    visual_tokens: int
    visual_cache: str  # "miss", or the tier that had the embeddings.
    decoder: str


@dataclass
class Receipt:
    """What the server did to produce a result. It is filled in as the request runs."""

    prompt_tokens: int
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    media: Sequence[MediaReceipt] = ()
    stage_seconds: Mapping[str, float] = field(default_factory=dict)
    sampler: str = ""
    prompt_token_ids: Sequence[int] = ()


@dataclass(frozen=True)
class Result:
    """The model's whole answer to a request."""

    text: str
    finish_reason: FinishReason
    receipt: Receipt
    choice_probabilities: Mapping[str, float] = field(default_factory=dict)
    logprobs: Sequence[TokenLogprob] = ()
    thinking: str = ""


@dataclass(frozen=True)
class ServerInfo:
    """The server's fixed settings: all that a run must record to be repeated."""

    model: str
    model_digest: str
    model_revision: str
    modalities: Sequence[str]
    engine: str
    device: str
    dtype: str
    vision_dtype: str
    max_model_len: int
    decoders: Sequence[str]
    options: Mapping[str, str]
    library_versions: Mapping[str, str]
