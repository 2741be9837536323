"""Multiple-choice questions, and the videos that they are about."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator

from telecine.errors import TelecineError
from telecine.evals.files import File, abbreviate

LETTERS = "ABCDEFGH"
UNKNOWN = "unknown"  # The value of a label that a question does not give.
DURATIONS = ("short", "medium", "long", UNKNOWN)

Duration = Annotated[
    Literal["short", "medium", "long", "unknown"], BeforeValidator(lambda v: str(v).strip().lower())
]


@dataclass(frozen=True)
class Question:
    """A question about one video, with two to eight options."""

    id: str
    video_id: str
    text: str
    options: Sequence[str]  # Each with its letter, such as "A. red".
    answer: str  # The right option's letter.
    # The report breaks scores down by each. --duration, --domain and --task-type select by theirs.
    labels: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)  # JSON, for the benchmark's own use.

    @property
    def letters(self) -> str:
        return LETTERS[: len(self.options)]

    @property
    def option_texts(self) -> list[str]:
        return [without_letter(option) for option in self.options]

    def rotated(self, turns: int) -> Self:
        """Each option moves this many letters on, and the last ones wrap round to the first."""
        if not turns:
            return self
        texts = self.option_texts
        answer = LETTERS[(LETTERS.index(self.answer) + turns) % len(texts)]
        return replace(self, options=lettered(texts[-turns:] + texts[:-turns]), answer=answer)


Select = Callable[[Sequence[Question]], list[Question]]


@dataclass(frozen=True)
class Entry:
    """One video of a data set: its questions and its files."""

    video_id: str
    questions: Sequence[Question]
    file: File | None  # A blind run needs none.
    size_bytes: int
    subtitles: File | None = None

    @classmethod
    def on_disk(
        cls, questions: Sequence[Question], file: Path, subtitles: Path | None = None
    ) -> Self:
        """An entry for a plain file, which may be missing."""
        video_id = questions[0].video_id
        if not file.is_file():
            return cls(video_id, questions, None, 0, subtitles)
        return cls(video_id, questions, file, file.stat().st_size, subtitles)


@dataclass(frozen=True)
class Dataset:
    """The videos that a run asks about."""

    title: str
    origin: str  # A path, or a hub name with its revision.
    entries: Sequence[Entry]

    @property
    def questions(self) -> list[Question]:
        return [question for entry in self.entries for question in entry.questions]


def lettered(texts: Sequence[str]) -> list[str]:
    return [f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False)]


def without_letter(option: str) -> str:
    return re.sub(r"^[A-H][.)]\s*", "", option)


def by_video(questions: Iterable[Question]) -> dict[str, list[Question]]:
    videos = defaultdict(list)
    for question in questions:
        videos[question.video_id].append(question)
    return dict(videos)


def duration_rank(question: Question) -> int:
    """Sorts short before medium before long. A benchmark's other classes come last."""
    duration = question.labels.get("duration", UNKNOWN)
    return DURATIONS.index(duration) if duration in DURATIONS else len(DURATIONS)


def check_found(source: object, missing: Sequence[str], total: int) -> None:
    if missing:
        names = abbreviate(missing)
        raise TelecineError(f"{source} lacks {len(missing)} of {total} videos: {names}")
