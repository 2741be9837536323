"""Picks the subtitles that go with the frames that the model sees."""

from collections.abc import Sequence
from typing import NamedTuple

import pysubs2

from telecine.errors import TelecineError
from telecine.evals.files import read_text
from telecine.evals.video_mme.dataset import File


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
