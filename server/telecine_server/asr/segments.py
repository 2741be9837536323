"""A transcript's timed segments, and the JSON in which the cache stores them."""

from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from pydantic import TypeAdapter


@dataclass(frozen=True)
class SpeechSegment:
    """A stretch of speech, timed in seconds after the video's first frame."""

    start: float = 0.0
    end: float = 0.0
    text: str = ""


@dataclass(frozen=True)
class _StoredTranscript:
    """A file in `transcripts-v1`. As in protobuf's JSON, zero and empty fields are left out."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    segments: list[SpeechSegment] = field(default_factory=list)


@cache
def _stored() -> "TypeAdapter[_StoredTranscript]":
    from pydantic import TypeAdapter  # A server that transcribes nothing can do without it.

    return TypeAdapter(_StoredTranscript)


def dump_segments(segments: list[SpeechSegment]) -> bytes:
    return _stored().dump_json(_StoredTranscript(segments), indent=2, exclude_defaults=True)


def load_segments(stored: bytes) -> list[SpeechSegment]:
    """Raises ValueError if the file is damaged."""
    return _stored().validate_json(stored).segments
