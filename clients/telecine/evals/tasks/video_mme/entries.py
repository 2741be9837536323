"""Videos with their questions, and the choice of which to run."""

import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from telecine.errors import TelecineError
from telecine.evals.files import abbreviate, digest
from telecine.evals.tasks.video_mme.results import DURATIONS, VideoResults

File = Path | zipfile.Path


@dataclass(frozen=True)
class Entry:
    video: VideoResults  # With no responses yet.
    file: File | None  # A blind run needs none.
    size_bytes: int
    subtitles: File | None


@dataclass(frozen=True)
class Dataset:
    title: str
    origin: str
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Selection:
    durations: Sequence[str] = ()
    domains: Sequence[str] = ()
    task_types: Sequence[str] = ()
    sample: int | None = None  # A number of videos, shared evenly among the durations.

    def apply(self, videos: Sequence[VideoResults], seed: int) -> list[VideoResults]:
        durations = _known("--duration", self.durations, (video.duration for video in videos))
        domains = _known("--domain", self.domains, (video.domain for video in videos))
        tasks = (question.task_type for video in videos for question in video.questions)
        task_types = _known("--task-type", self.task_types, tasks)
        kept = [
            video.model_copy(update={"questions": questions})
            for video in videos
            if video.duration in durations and video.domain in domains
            if (questions := [each for each in video.questions if each.task_type in task_types])
        ]
        if not kept:
            raise TelecineError("no question has that duration, domain and task type together")
        shuffled = sorted(kept, key=lambda video: digest(seed, video.video_id))
        by_turns = zip_longest(*([v for v in shuffled if v.duration == d] for d in DURATIONS))
        drawn = {*[video.video_id for turn in by_turns for video in turn if video][: self.sample]}
        return [video for video in kept if video.video_id in drawn]


def _known(option: str, wanted: Sequence[str], labels: Iterable[str]) -> set[str]:
    present = dict.fromkeys(labels)
    for name in wanted:
        if not any(label.casefold() == name.casefold() for label in present):
            raise TelecineError(f"{option} {name!r} is not among {abbreviate([*present], 30)}")
    folded = {name.casefold() for name in wanted}
    return {label for label in present if not wanted or label.casefold() in folded}


def check_found(source: object, missing: Sequence[str], total: int) -> None:
    if missing:
        raise TelecineError(
            f"{source} lacks {len(missing)} of {total} videos: {abbreviate(missing)}"
        )
