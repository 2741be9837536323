"""What is measured, and the target for each comparison."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.versus.inputs.tiny_models import TINY_MODELS
from benchmarks.versus.systems.stages_alone import stages_alone
from benchmarks.versus.work import Job, Outcome
from telecine.cli.demo import MODEL as REAL_MODEL
from telecine.evals.tasks.video_mme.benchmark import VideoMME

SLOW_SYSTEMS = "vllm-defaults", "lmms-eval"
OURS = "telecine"


class Target(NamedTuple):
    bound: float
    is_speedup: bool = True  # The other row's time over telecine's. If not, the reverse.

    def ratio(self, ours: float, theirs: float) -> float:
        return theirs / ours if self.is_speedup else ours / theirs

    def is_met(self, ratio: float) -> bool:
        return ratio >= self.bound if self.is_speedup else ratio <= self.bound

    def __str__(self) -> str:
        if self.is_speedup:
            return f"at least {self.bound:g} times as fast"
        return f"at most {self.bound:g} times as long"


@dataclass(frozen=True)
class Row:
    name: str
    system: str
    target: Target | None = None  # For the case's first row against this one.
    run: Callable[[Any, Job], Outcome] = lambda system, job: system.answer(job)
    # The case whose files it is given again, after a restart.
    again: str | None = None

    @property
    def found_in(self) -> str:
        return "disk" if self.again and self.system == OURS else "nowhere"


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    models: Sequence[str]
    rows: Sequence[Row]
    frames: int | None = 32  # None for images.
    max_tokens: int = VideoMME.max_tokens
    runs_per_repeat: int = 1  # More for a case so short that noise would decide it.


def _peer(system: str, speedup: float, again: str | None = None) -> Row:
    return Row(system, system, Target(speedup), again=again)


def _evaluating(subtitles: str) -> Callable[[Any, Job], Outcome]:
    return lambda server, job: server.evaluate(job, subtitles)


_TINY = list(TINY_MODELS)
CASES = [
    Case(
        "cold",
        "Videos, cold",
        _TINY,
        [Row(OURS, OURS), _peer("vllm-best", 2), _peer("vllm-defaults", 30)],
    ),
    Case(
        "restart",
        "The same videos after a restart",
        _TINY,
        [Row(OURS, OURS, again="cold"), _peer("vllm-best", 10, again="cold")],
    ),
    Case(
        "real",
        "Videos, cold, with real weights",
        [REAL_MODEL],
        [
            Row(OURS, OURS),
            Row("stages-alone", OURS, Target(1.1, is_speedup=False), stages_alone, again="real"),
            _peer("lmms-eval", 2),
        ],
        frames=16,
    ),
    Case(
        "subtitles",
        "With and without subtitles in one pass",
        _TINY[:1],
        [
            Row("both-settings", OURS, run=_evaluating("both")),
            Row("one-setting", OURS, Target(1.25, is_speedup=False), _evaluating("without")),
        ],
    ),
    Case(
        "images",
        "Images and long answers",
        _TINY,
        [Row(OURS, OURS), _peer("vllm-best", 1)],
        frames=None,
        max_tokens=300,  # ConTextual's.
        runs_per_repeat=3,
    ),
]
