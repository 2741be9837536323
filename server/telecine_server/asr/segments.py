"""A transcript's timed segments, and the JSON in which the cache stores them."""

from dataclasses import dataclass, field

from pydantic import ConfigDict, TypeAdapter, with_config


@dataclass(frozen=True)
class SpeechSegment:
    """A stretch of speech, timed in seconds after the video's first frame."""

    start: float = 0.0
    end: float = 0.0
    text: str = ""


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class _StoredTranscript:
    """A file in `transcripts-v1`. As in protobuf's JSON, zero and empty fields are left out."""

    segments: list[SpeechSegment] = field(default_factory=list)


_STORED = TypeAdapter(_StoredTranscript)


def dump_segments(segments: list[SpeechSegment]) -> bytes:
    return _STORED.dump_json(_StoredTranscript(segments), indent=2, exclude_defaults=True)


def load_segments(stored: bytes) -> list[SpeechSegment]:
    """Raises ValueError if the file is damaged."""
    return _STORED.validate_json(stored).segments
