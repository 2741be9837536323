"""Two runs, question by question."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from telecine.errors import TelecineError
from telecine.evals.report import accuracy
from telecine.evals.report.report import Report
from telecine.evals.scoring import (
    Metric,
    Outcome,
    Scorecard,
    Table,
    estimate,
    label,
    pair_up,
    paired_difference,
)
from telecine.evals.store import Run, differences

_QUESTION_CHARACTERS = 70


@dataclass(frozen=True)
class Comparison:
    """A comparison pairs two runs' outcomes on the questions that both scored."""

    first: Report
    second: Report
    metric: Metric
    paired: dict[str, list[tuple[Outcome, Outcome]]]  # By condition.

    @classmethod
    def of(cls, first_path: Path, second_path: Path, condition: str | None = None) -> "Comparison":
        first, second = (Report.of(Run(path)) for path in (first_path, second_path))
        one, other = first.scorecard, second.scorecard
        benchmarks = sorted({report.run.settings["benchmark"] for report in (first, second)})
        if len(benchmarks) > 1:
            raise TelecineError(f"the runs are of different benchmarks: {', '.join(benchmarks)}")
        metric = next((each for each in one.metrics if each in other.metrics), None)
        if not metric:
            raise TelecineError("the runs have no score in common: their table has no references")
        paired = {}
        for a, b in _conditions(one, other, condition):
            name = a if a == b else f"{a}, then {b}"
            paired[name] = pair_up(one.conditions[a], other.conditions[b], metric)
        if not all(paired.values()):
            raise TelecineError("the runs have no question in common")
        return cls(first, second, metric, paired)

    @property
    def notices(self) -> list[str]:
        found = []
        for name, report in ("First", self.first), ("Second", self.second):
            found += [f"{name} run: {notice}" for notice in report.notices]
            outcomes = next(iter(report.scorecard.conditions.values()))
            scored = sum(self.metric.name in outcome.scores for outcome in outcomes)
            shared = len(next(iter(self.paired.values())))
            if shared < scored:
                found.append(f"{name} run: only {shared} of its {scored} questions are in both.")
        return found

    @property
    def differences(self) -> list[tuple[str, str, str]]:
        names = [*self.first.run.settings, *self.second.run.settings]
        first, second = (
            {"model": report.model}
            | {name: report.run.setting(name) for name in names}
            | dict(report.scorecard.settings)
            for report in (self.first, self.second)
        )
        return differences(first, second)

    def _sides(self, condition: str) -> tuple[list[Outcome], list[Outcome]]:
        return [a for a, _ in self.paired[condition]], [b for _, b in self.paired[condition]]

    def _flipped(self, condition: str, to: int) -> list[tuple[Outcome, Outcome]]:
        """The questions whose score changed to 1, or to 0."""
        if not self.metric.is_binary:
            return []
        name = self.metric.name
        pairs = self.paired[condition]
        return [(a, b) for a, b in pairs if a.scores[name] != to and b.scores[name] == to]

    def _flipped_row(self, first: Outcome, second: Outcome) -> list[str]:
        answers = _shown_answer(first, self.first.run), _shown_answer(second, self.second.run)
        return [first.id, _shorten(first.question), _shorten(first.reference), *answers]

    def tables(self) -> list[Table]:
        sides = {label(condition): self._sides(condition) for condition in self.paired}
        scores = [
            [name, *(estimate(pair[side], self.metric) for pair in sides.values())]
            for side, name in enumerate(("first", "second"))
        ]
        kinds = {k: v for k, v in self.first.scorecard.breakdowns.items() if k != "sub_category"}
        tables = [
            Table("What differs", ["", "first", "second"], self.differences),
            Table(f"{self.metric.name}, with 95% intervals", ["", *sides], scores),
            accuracy.difference_table("Second minus first", sides, self.metric, kinds),
        ]
        for condition in self.paired:
            for to, verb in (1, "Gained"), (0, "Lost"):
                rows = [self._flipped_row(*pair) for pair in self._flipped(condition, to)]
                title = f"{verb}, {label(condition)}: {len(rows)}"
                tables.append(Table(title, ["id", "question", "right", "first", "second"], rows))
        return tables

    def as_json(self) -> dict[str, Any]:
        conditions: dict[str, dict[str, Any]] = {}
        for condition in self.paired:
            before, after = self._sides(condition)
            figures = {
                "first": estimate(before, self.metric),
                "second": estimate(after, self.metric),
                "difference": paired_difference(before, after, self.metric),
            }
            conditions[condition] = {
                name: asdict(each) if each else None for name, each in figures.items()
            }
            for to, name in (1, "gained"), (0, "lost"):
                conditions[condition] |= {name: [a.id for a, _ in self._flipped(condition, to)]}
        return {
            "measure": self.metric.name,
            "notices": self.notices,
            "differences": {name: values for name, *values in self.differences},
            "conditions": conditions,
        }


def _conditions(one: Scorecard, other: Scorecard, wanted: str | None) -> list[tuple[str, str]]:
    if wanted:
        first, _, second = wanted.partition(",")
        chosen = [(first, second or first)]
    else:
        chosen = [(name, name) for name in one.conditions if name in other.conditions]
        if not chosen and len(one.conditions) == len(other.conditions) == 1:
            chosen = list(zip(one.conditions, other.conditions, strict=True))
    if not (chosen and all(a in one.conditions and b in other.conditions for a, b in chosen)):
        raise TelecineError(
            f"the first run has {', '.join(one.conditions)} and the second has "
            f"{', '.join(other.conditions)}: choose with --condition FIRST,SECOND"
        )
    return chosen


def _shown_answer(outcome: Outcome, run: Run) -> str:
    answer = outcome.letter or _shorten(outcome.response) or outcome.status
    return f"{answer} (cut off)" if run.is_cut_off(outcome.record_id) else answer


def _shorten(text: str) -> str:
    if len(text) <= _QUESTION_CHARACTERS:
        return text
    return text[:_QUESTION_CHARACTERS] + "…"
