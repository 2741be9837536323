"""What the server returns. The .proto documents each field."""

from dataclasses import dataclass, field

from telecine.errors import RequestError


@dataclass(frozen=True)
class FramePlan:
    frame_indices: list[int]
    timestamps: list[float]
    frame_count: int
    duration_seconds: float
    width: int
    height: int


@dataclass(frozen=True)
class MediaReceipt:
    media_id: str
    plan: FramePlan | None
    visual_tokens: int
    visual_cache: str
    """One of "miss", "device", "host" and "disk"."""
    decoder: str


@dataclass(frozen=True)
class Receipt:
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
        """The first field in which the two could answer differently."""
        names = "model_digest", "dtype", "vision_dtype", "options"
        return next((name for name in names if getattr(self, name) != getattr(other, name)), None)
