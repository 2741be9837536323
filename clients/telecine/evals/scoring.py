"""What a benchmark makes of a run's answers. Reports and comparisons need nothing else."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from telecine.evals import stats
from telecine.evals.stats import Difference, Estimate

Status = Literal["correct", "wrong", "unreadable", "failed", "not judged"]
Cell = str | Estimate | None


@dataclass(frozen=True)
class Metric:
    name: str
    is_share: bool = True  # Whether each question scores 0 or 1.
    within: stats.Range = 0, 1


@dataclass(frozen=True)
class Outcome:
    """One question under one condition."""

    id: str  # The same in every condition and run.
    record_id: str
    group: str
    labels: Mapping[str, str]  # Such as {"duration": "short"}.
    question: str
    reference: str
    response: str
    status: Status
    scores: Mapping[str, float]  # By measure. A measure that leaves this question out is absent.
    options: Sequence[str] = ()
    letter: str = ""  # The option that the response was read as.
    notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]  # Each begins with its label.
    caption: str = ""
    chart: Literal["bars", "radar", ""] = ""
    is_detail: bool = False  # Left out of the terminal, and folded away on the page.


@dataclass(frozen=True)
class Scorecard:
    title: str
    conditions: Mapping[str, Sequence[Outcome]]
    measures: Sequence[Metric]  # The first is the headline.
    explanation: str = ""
    notices: Sequence[str] = ()  # What a reader must know before any figure.
    tables: Sequence[Table] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # Besides the run's, as its judge.
    summary: Mapping[str, Any] = field(default_factory=dict)  # Goes into summary.json.

    @property
    def breakdowns(self) -> dict[str, list[str]]:
        """Each kind of label that tells questions apart, with its values."""
        found: dict[str, dict[str, None]] = {}
        for outcomes in self.conditions.values():
            for outcome in outcomes:
                for kind, label in outcome.labels.items():
                    found.setdefault(kind, {})[label] = None
        return {kind: list(labels) for kind, labels in found.items() if len(labels) > 1}


def label(name: str) -> str:
    return name.replace("_", " ")


def with_label(outcomes: Iterable[Outcome], kind: str, label: str) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.labels.get(kind) == label]


def estimate(outcomes: Iterable[Outcome], measure: Metric) -> Estimate | None:
    scores = ((o.group, o.scores[measure.name]) for o in outcomes if measure.name in o.scores)
    return stats.proportion(scores) if measure.is_share else stats.mean(scores, measure.within)


def pairs(
    before: Iterable[Outcome], after: Iterable[Outcome], measure: Metric
) -> list[tuple[Outcome, Outcome]]:
    """The questions that both scored, with the same words and the same right answer."""

    def scored(outcomes: Iterable[Outcome]) -> dict[object, Outcome]:
        return {
            (o.id, o.question, tuple(o.options), o.reference): o
            for o in outcomes
            if measure.name in o.scores
        }

    others = scored(after)
    return [(outcome, others[key]) for key, outcome in scored(before).items() if key in others]


def change(
    before: Iterable[Outcome], after: Iterable[Outcome], measure: Metric
) -> Difference | None:
    changes = (
        (old.group, new.scores[measure.name] - old.scores[measure.name])
        for old, new in pairs(before, after, measure)
    )
    reach = measure.within[1] - measure.within[0]
    return stats.paired(changes, (-reach, reach))
