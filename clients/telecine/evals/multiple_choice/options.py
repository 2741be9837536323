"""The options of every multiple-choice video benchmark."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Literal

from telecine.errors import TelecineError
from telecine.evals.files import abbreviate, digest
from telecine.evals.generation import Generation
from telecine.evals.multiple_choice.questions import UNKNOWN, Question, by_video, duration_rank
from telecine.evals.options import ModelOptions, RunOptions
from telecine.options import Flag, Flags, FrameOptions


def _only(name: str) -> Flag:
    return Flag("Only these. Repeatable.", name=name, metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which of a data set's questions to ask."""

    durations: Annotated[Sequence[str], _only("duration")] = ()
    domains: Annotated[Sequence[str], _only("domain")] = ()
    task_types: Annotated[Sequence[str], _only("task-type")] = ()
    sample: Annotated[int | None, Flag("Only this many videos, by --seed.", min=1)] = None

    def apply(self, questions: Sequence[Question], seed: int) -> list[Question]:
        wanted = {"duration": self.durations, "domain": self.domains, "task_type": self.task_types}
        kept = list(questions)
        for kind, names in wanted.items():
            if names:
                values = _matching_values(questions, kind, names)
                kept = [each for each in kept if each.labels.get(kind, UNKNOWN) in values]
        if not kept:
            raise TelecineError("no question has that duration, domain and task type together")
        drawn = set(_drawing_order(kept, seed)[: self.sample])
        return [question for question in kept if question.video_id in drawn]


def _matching_values(questions: Sequence[Question], kind: str, names: Sequence[str]) -> set[str]:
    """The values of one kind of label that the user named, in any letter case."""
    present = list(dict.fromkeys(question.labels.get(kind, UNKNOWN) for question in questions))
    values = set()
    for name in names:
        matches = {value for value in present if value.casefold() == name.casefold()}
        if not matches:
            flag = f"--{kind.replace('_', '-')}"
            raise TelecineError(f"{flag} {name!r} is not among {abbreviate(present, 30)}")
        values |= matches
    return values


def _drawing_order(questions: Sequence[Question], seed: int) -> list[str]:
    """The videos' ids in a seeded random order that takes from each duration by turns."""
    videos, strata = by_video(questions), defaultdict(list)
    for video_id in sorted(videos, key=lambda video_id: digest(seed, video_id)):
        first = videos[video_id][0]
        strata[duration_rank(first), first.labels.get("duration", UNKNOWN)].append(video_id)
    turns = zip_longest(*(strata[key] for key in sorted(strata)))
    return [video_id for turn in turns for video_id in turn if video_id is not None]


@dataclass(frozen=True, kw_only=True)
class VideoRunOptions(RunOptions):
    """How a run of videos uses its servers."""

    videos_at_once: Annotated[int, Flag("For each server.", min=1, max=256)] = 8
    preview_frames: Annotated[int, Flag("Of each video, in the report.", min=0, max=64)] = 8

    def in_flight(self, addresses: Sequence[str]) -> int:
        return self.videos_at_once


def _frame_counts(flag: str, text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(part.isdecimal() and int(part) for part in parts):
        raise TelecineError(f"{flag} takes frame counts such as 8,16,32, not {text!r}")
    return tuple(sorted({int(part) for part in parts}))


_FRAMES, _SPEECH, _ASKING = "Frames", "Subtitles and speech", "Asking"


@dataclass(frozen=True, kw_only=True)
class Options:
    """All the options of `telecine eval` for a multiple-choice benchmark."""

    model: Annotated[ModelOptions, Flags("Model", record=False)] = field(
        default_factory=ModelOptions
    )
    selection: Annotated[Selection, Flags("Questions")] = field(default_factory=Selection)
    sampling: Annotated[FrameOptions, Flags(_FRAMES, omit=["times"])] = field(
        default_factory=FrameOptions
    )
    sweep: Annotated[
        Sequence[int],
        Flag(
            "A run for each of these frame counts.",
            heading=_FRAMES,
            metavar="8,16,32",
            parse=_frame_counts,
            given_as=str,
            record=False,
        ),
    ] = ()
    subtitles: Annotated[
        Literal["without", "with", "both"], Flag("Ask with subtitles, or not.", heading=_SPEECH)
    ] = "without"
    all_subtitles: Annotated[bool, Flag("Not only those at the frames.", heading=_SPEECH)] = False
    transcript: Annotated[bool, Flag("Also ask with a transcript.", heading=_SPEECH)] = False
    speech_server: Annotated[
        str | None,
        Flag("Makes the transcripts.", heading=_SPEECH, metavar="HOST:PORT", record=False),
    ] = None
    blind: Annotated[bool, Flag("Show no video.", heading=_ASKING)] = False
    choices: Annotated[bool, Flag("Take the likeliest letter.", heading=_ASKING)] = False
    rotations: Annotated[bool, Flag("Also rotate the options.", heading=_ASKING)] = False
    # A run records the template's text, and not the file's name.
    prompt: Annotated[
        Path | None, Flag("Your own template.", heading=_ASKING, metavar="FILE", record=False)
    ] = None
    generation: Annotated[Generation, Flags("Generation")] = field(default_factory=Generation)
    run: Annotated[VideoRunOptions, Flags("Run", record=False)] = field(
        default_factory=VideoRunOptions
    )

    def __post_init__(self) -> None:
        if self.sweep and (self.sampling.frames or self.blind):
            raise TelecineError("--sweep sets the frames, so it cannot go with --frames or --blind")
        if self.choices and self.generation.thinking:
            raise TelecineError("--choices leaves no room for --thinking")
        if self.all_subtitles and self.subtitles == "without":
            raise TelecineError("--all-subtitles needs --subtitles with, or both")
        if self.speech_server and not self.transcript:
            raise TelecineError("--speech-server needs --transcript")
        if self.blind and self.subtitles != "without" and not self.all_subtitles:
            raise TelecineError(
                "a blind run has no frames to match subtitles to: add --all-subtitles"
            )
