"""The words that go with a video: its subtitles, or a transcript."""

from collections.abc import Sequence
from typing import NamedTuple

import pysubs2

from telecine.errors import TelecineError
from telecine.evals.files import read_text
from telecine.evals.tasks.video_mme.entries import File
from telecine.types import Transcript


class Cue(NamedTuple):
    start_ms: int
    end_ms: int
    text: str


def read_cues(file: File) -> list[Cue]:
    text = read_text(file)
    events = pysubs2.SSAFile.from_string(text, format_="srt")
    if not events and text.strip():
        raise TelecineError(f"{file} is not in SRT format: it has no timed cues")
    return [Cue(each.start, each.end, " ".join(each.plaintext.split())) for each in events]


def lines_at(cues: Sequence[Cue], timestamps: Sequence[float]) -> list[str]:
    """For each frame, the first cue showing at its time, unless that is blank. Repeats stay."""
    lines = []
    for seconds in timestamps:
        # Whole milliseconds, rounded down once binary rounding error is out of the way.
        time = int(round(seconds * 1000, 6))
        lines.append(next((cue.text for cue in cues if cue.start_ms < time < cue.end_ms), ""))
    return [line for line in lines if line]


def all_lines(cues: Sequence[Cue], start: float = 0, end: float | None = None) -> list[str]:
    return [
        cue.text
        for cue in sorted(cues, key=lambda cue: cue.start_ms)
        if cue.text and _overlaps(cue.start_ms / 1000, cue.end_ms / 1000, start, end)
    ]


def timed_lines(transcript: Transcript, start: float = 0, end: float | None = None) -> list[str]:
    return [
        f"[{_clock(each.start)}-{_clock(each.end)}] {' '.join(each.text.split())}"
        for each in transcript.segments
        if _overlaps(each.start, each.end, start, end)
    ]


def _overlaps(first: float, last: float, start: float, end: float | None) -> bool:
    """Words come only from the stretch that the frames do."""
    return last >= start and (end is None or first < end)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes:02}:{rest:02}"
