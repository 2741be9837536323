"""Official and strict accuracy, overall and broken down."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from telecine.evals.counts import Count
from telecine.evals.tasks.video_mme.extraction import official_letter, strict_letter
from telecine.evals.tasks.video_mme.results import DURATIONS, Question, VideoResults

BREAKDOWNS = ("by_duration", "by_domain", "by_sub_category", "by_task_type")
EXPLANATION = (
    "Strict counts an unanswered question as wrong; official leaves it out, and takes the first "
    "A to D even inside a word. Intervals are clustered by video."
)


@dataclass
class Tally:
    overall: Count = field(default_factory=Count)
    breakdowns: dict[str, defaultdict[str, Count]] = field(
        default_factory=lambda: {name: defaultdict(Count) for name in BREAKDOWNS}
    )

    def add(self, video: VideoResults, question: Question, letter: str) -> None:
        labels = video.duration, video.domain, video.sub_category, question.task_type
        cells = [self.breakdowns[by][label] for by, label in zip(BREAKDOWNS, labels, strict=True)]
        for cell in self.overall, *cells:
            cell.add(video.video_id, letter == question.answer if letter else None)

    def as_json(self) -> dict[str, Any]:
        return {"overall": self.overall.as_json()} | {
            by: {label: cell.as_json() for label, cell in cells.items()}
            for by, cells in self.breakdowns.items()
        }


@dataclass
class Figures:
    """One way of reading the responses, tallied for all videos and for each duration."""

    everything: Tally = field(default_factory=Tally)
    within: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def as_json(self) -> dict[str, Any]:
        within = {duration: tally.as_json() for duration, tally in self.within.items()}
        for tally in within.values():
            del tally["by_duration"]
        return self.everything.as_json() | {"within_duration": within}


@dataclass
class Scores:
    official: Figures = field(default_factory=Figures)  # Accuracy is correct / answered.
    strict: Figures = field(default_factory=Figures)  # Accuracy is correct / total.

    def as_json(self) -> dict[str, Any]:
        return self.official.as_json() | {"strict": self.strict.as_json()}


def score(videos: Sequence[VideoResults]) -> Scores:
    scores = Scores()
    for video in sorted(videos, key=lambda video: DURATIONS.index(video.duration)):
        for question in video.questions:
            for figures, letter in (
                (scores.official, official_letter(question.response, question.options)),
                (scores.strict, strict_letter(question.response, question.options)),
            ):
                figures.everything.add(video, question, letter)
                figures.within[video.duration].add(video, question, letter)
    return scores
