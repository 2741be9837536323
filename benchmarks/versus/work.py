"""What a system is asked, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

QUESTIONS_AT_ONCE = 64  # For every server.


class Item(NamedTuple):
    file: Path
    prompts: Sequence[str]


@dataclass(frozen=True)
class Job:
    stamp: str  # Differs whenever the files do.
    folder: Path
    items: Sequence[Item]
    frames: int | None  # None for images.
    max_tokens: int


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    output_tokens: int
    frame_indices: list[int] | None = None  # Where the system tells.
    cached_tokens: int = 0


@dataclass(frozen=True)
class Outcome:
    seconds: float
    replies: Sequence[Reply]  # In the order of the job's prompts.
    # Where the files' visual tokens first came from: "nowhere", "memory" or "disk".
    found_in: frozenset[str] = frozenset({"nowhere"})
    details: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    model: str
    dtype: str
    max_model_len: int | None
    workspace: Path  # Holds every job's files, and outlasts a restart.
    log: Path
    lmms_eval_python: Path | None = None
    vllm_best_arguments: Sequence[str] = ()
    vllm_decode_threads: int = 0


class System(Protocol):
    settings: dict[str, object]

    def answer(self, job: Job) -> Outcome: ...
