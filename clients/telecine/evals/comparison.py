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
    change,
    estimate,
    label,
    pairs,
)
from telecine.evals.store import Run, differences

_QUESTION_CHARACTERS = 70


@dataclass(frozen=True)
class Comparison:
    first: Report
    second: Report
    measure: Metric
    paired: dict[str, list[tuple[Outcome, Outcome]]]  # By condition.

    @classmethod
    def of(cls, first_path: Path, second_path: Path, condition: str | None = None) -> "Comparison":
        first, second = (Report.of(Run(path)) for path in (first_path, second_path))
        one, other = first.findings, second.findings
        if len(kinds := {report.run.settings["benchmark"] for report in (first, second)}) > 1:
            raise TelecineError(f"the runs are of different benchmarks: {', '.join(sorted(kinds))}")
        if not (measure := next((m for m in one.measures if m in other.measures), None)):
            raise TelecineError("the runs have no score in common: their table has no references")
        paired = {
            a if a == b else f"{a}, then {b}": pairs(
                one.conditions[a], other.conditions[b], measure
            )
            for a, b in _conditions(one, other, condition)
        }
        if not all(paired.values()):
            raise TelecineError("the runs have no question in common")
        return cls(first, second, measure, paired)

    @property
    def notices(self) -> list[str]:
        found = []
        for name, report in ("First", self.first), ("Second", self.second):
            found += [f"{name} run: {notice}" for notice in report.notices]
            outcomes = next(iter(report.findings.conditions.values()))
            scored = sum(self.measure.name in outcome.scores for outcome in outcomes)
            if (shared := len(next(iter(self.paired.values())))) < scored:
                found.append(f"{name} run: only {shared} of its {scored} questions are in both.")
        return found

    @property
    def differences(self) -> list[tuple[str, str, str]]:
        names = [*self.first.run.settings, *self.second.run.settings]
        first, second = (
            {"model": report.model}
            | {name: report.run.setting(name) for name in names}
            | dict(report.findings.settings)
            for report in (self.first, self.second)
        )
        return differences(first, second)

    def _sides(self, condition: str) -> tuple[list[Outcome], list[Outcome]]:
        return [a for a, _ in self.paired[condition]], [b for _, b in self.paired[condition]]

    def _flipped(self, condition: str, to: int) -> list[tuple[Outcome, Outcome]]:
        name, paired = self.measure.name, self.paired[condition] if self.measure.is_share else []
        return [(a, b) for a, b in paired if a.scores[name] != b.scores[name] == to]

    def tables(self) -> list[Table]:
        sides = {label(condition): self._sides(condition) for condition in self.paired}
        scores = [
            [name, *(estimate(pair[side], self.measure) for pair in sides.values())]
            for side, name in enumerate(("first", "second"))
        ]
        kinds = {k: v for k, v in self.first.findings.breakdowns.items() if k != "sub_category"}
        tables = [
            Table("What differs", ["", "first", "second"], self.differences),
            Table(f"{self.measure.name}, with 95% intervals", ["", *sides], scores),
            accuracy.changes("Second minus first", sides, self.measure, kinds),
        ]
        for condition in self.paired:
            for to, verb in (1, "Gained"), (0, "Lost"):
                rows = [
                    [a.id, _cut(a.question), _cut(a.reference), _said(a), _said(b)]
                    for a, b in self._flipped(condition, to)
                ]
                title = f"{verb}, {label(condition)}: {len(rows)}"
                tables.append(Table(title, ["id", "question", "right", "first", "second"], rows))
        return tables

    def as_json(self) -> dict[str, Any]:
        conditions: dict[str, dict[str, Any]] = {}
        for condition in self.paired:
            before, after = self._sides(condition)
            figures = {
                "first": estimate(before, self.measure),
                "second": estimate(after, self.measure),
                "difference": change(before, after, self.measure),
            }
            conditions[condition] = {name: each and asdict(each) for name, each in figures.items()}
            for to, name in (1, "gained"), (0, "lost"):
                conditions[condition] |= {name: [a.id for a, _ in self._flipped(condition, to)]}
        return {
            "measure": self.measure.name,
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


def _said(outcome: Outcome) -> str:
    return outcome.letter or _cut(outcome.response) or outcome.status


def _cut(text: str) -> str:
    return text[:_QUESTION_CHARACTERS] + "…" * (len(text) > _QUESTION_CHARACTERS)
