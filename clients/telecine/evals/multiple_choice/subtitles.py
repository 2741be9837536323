"""The words that go with a video: its subtitles, or a transcript."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pysubs2

from telecine.errors import TelecineError
from telecine.evals.files import File, read_text
from telecine.types import Transcript


class Cue(NamedTuple):
    """A line of text, and when it is shown or said."""

    start_ms: float
    end_ms: float
    text: str


def read_srt(file: File) -> list[Cue]:
    text = read_text(file)
    events = pysubs2.SSAFile.from_string(text, format_="srt")
    if not events and text.strip():
        raise TelecineError(f"{file} is not in SRT format: it has no timed cues")
    return [Cue(each.start, each.end, " ".join(each.plaintext.split())) for each in events]


def cues_at(cues: Sequence[Cue], timestamps: Iterable[float]) -> list[Cue]:
    """For each frame, the first cue showing at its time, unless that is blank. Repeats stay."""
    found = []
    for seconds in timestamps:
        # Whole milliseconds, rounded down once binary rounding error is out of the way.
        time = int(round(seconds * 1000, 6))
        showing = next((cue for cue in cues if cue.start_ms < time < cue.end_ms), None)
        if showing and showing.text:
            found.append(showing)
    return found


def cues_between(cues: Iterable[Cue], start: float, end: float | None) -> list[Cue]:
    return [
        cue
        for cue in sorted(cues, key=lambda cue: cue.start_ms)
        if cue.text and _overlaps(cue.start_ms / 1000, cue.end_ms / 1000, start, end)
    ]


def transcript_cues(transcript: Transcript, start: float, end: float | None) -> list[Cue]:
    """Each segment's text begins with its times, such as "[01:05-01:09]"."""
    cues = []
    for each in transcript.segments:
        if _overlaps(each.start, each.end, start, end):
            text = f"[{_clock(each.start)}-{_clock(each.end)}] {' '.join(each.text.split())}"
            cues.append(Cue(each.start * 1000, each.end * 1000, text))
    return cues


def _overlaps(first: float, last: float, start: float, end: float | None) -> bool:
    """Whether words from `first` to `last` fall in the span that frames are taken from."""
    return last >= start and (end is None or first < end)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes:02}:{rest:02}"
