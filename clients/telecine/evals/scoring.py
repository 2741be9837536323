"""Scored questions, and every figure that comes from them.

A run's report, `telecine compare` and `telecine score` all work from a list of `Outcome`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from telecine.evals import stats
from telecine.evals.stats import Difference, Estimate

Status = Literal["correct", "wrong", "unreadable", "failed", "not judged"]
Cell = str | Estimate | None


@dataclass(frozen=True)
class Metric:
    """A way to score each question, and to average the scores."""

    name: str
    is_binary: bool = True  # Each question scores 0 or 1.
    bounds: stats.Range = 0, 1
    skips_unanswered: bool = False  # A question with no readable answer gets no score.
    macro_over: str | None = None  # A kind of label whose values weigh the same in the mean.


@dataclass(frozen=True)
class Outcome:
    """The result of one question under one condition."""

    id: str  # The same in every condition and run.
    record_id: str  # Of its answer in the run.
    group: str  # Its video or image.
    labels: Mapping[str, str]  # By kind, such as {"duration": "short"}.
    question: str
    reference: str
    response: str
    status: Status
    scores: Mapping[str, float]  # By metric. A metric that leaves this question out is absent.
    options: Sequence[str] = ()
    letter: str = ""  # The option that the response was read as.
    notes: Mapping[str, str] = field(default_factory=dict)  # Shown on the report's page.
    repeat_ids: Sequence[str] = ()  # Of its further answers, such as to its other rotations.

    @property
    def record_ids(self) -> list[str]:
        return [self.record_id, *self.repeat_ids]


@dataclass(frozen=True)
class Table:
    """A table that can be shown in a terminal, in Markdown or on a page."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]  # Each begins with its label.
    caption: str = ""
    chart: Literal["bars", "radar", ""] = ""
    is_detail: bool = False  # Left out of the terminal, and folded away on the page.


@dataclass(frozen=True)
class Scorecard:
    """A benchmark's scoring of a run. Reports and comparisons need nothing else from it."""

    title: str
    conditions: Mapping[str, Sequence[Outcome]]
    metrics: Sequence[Metric]  # The first is the headline.
    explanation: str = ""
    notices: Sequence[str] = ()  # What a reader must know before any figure.
    tables: Sequence[Table] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # Beyond the run's, such as a judge.
    summary: Mapping[str, Any] = field(default_factory=dict)  # Goes into summary.json.

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for outcomes in self.conditions.values() for outcome in outcomes]

    @cached_property
    def breakdowns(self) -> dict[str, list[str]]:
        """Each kind of label that has more than one value, with its values."""
        found: dict[str, dict[str, None]] = {}
        for outcomes in self.conditions.values():
            for outcome in outcomes:
                for kind, value in outcome.labels.items():
                    found.setdefault(kind, {})[value] = None
        return {kind: list(values) for kind, values in found.items() if len(values) > 1}


def label(name: str) -> str:
    """A stored name as it is shown, such as "with subtitles" for with_subtitles."""
    return name.replace("_", " ")


def with_label(outcomes: Iterable[Outcome], kind: str, value: str) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.labels.get(kind) == value]


def group_by(outcomes: Iterable[Outcome], kind: str) -> dict[str, list[Outcome]]:
    """The outcomes for each value of one kind of label, in order of first appearance."""
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.labels[kind]].append(outcome)
    return dict(groups)


def counts(outcomes: Sequence[Outcome], metric: Metric) -> dict[str, int]:
    """The tally behind a binary metric, as `telecine score --json` and summary.json give it."""
    if metric.skips_unanswered:
        answered = sum(metric.name in outcome.scores for outcome in outcomes)
    else:
        answered = sum(outcome.status in ("correct", "wrong") for outcome in outcomes)
    correct = sum(outcome.scores.get(metric.name) == 1 for outcome in outcomes)
    return {"correct": correct, "answered": answered, "total": len(outcomes)}


def counts_by(outcomes: Iterable[Outcome], metric: Metric, kind: str) -> dict[str, dict[str, int]]:
    return {value: counts(part, metric) for value, part in group_by(outcomes, kind).items()}


def estimate(outcomes: Iterable[Outcome], metric: Metric) -> Estimate | None:
    """The metric's mean, with its 95% interval. None if it scored none of these questions."""
    scored = [(each, each.scores[metric.name]) for each in outcomes if metric.name in each.scores]
    if metric.is_binary and not metric.macro_over:
        return stats.proportion(_clustered(scored, metric))
    return stats.mean(_clustered(scored, metric), metric.bounds)


def pair_up(
    before: Iterable[Outcome], after: Iterable[Outcome], metric: Metric
) -> list[tuple[Outcome, Outcome]]:
    """The questions that both sides scored, with the same words and the same right answer."""

    def by_question(outcomes: Iterable[Outcome]) -> dict[object, Outcome]:
        return {
            (each.id, each.question, tuple(each.options), each.reference): each
            for each in outcomes
            if metric.name in each.scores
        }

    others = by_question(after)
    return [(each, others[key]) for key, each in by_question(before).items() if key in others]


def paired_difference(
    before: Iterable[Outcome], after: Iterable[Outcome], metric: Metric
) -> Difference | None:
    changes = [
        (old, new.scores[metric.name] - old.scores[metric.name])
        for old, new in pair_up(before, after, metric)
    ]
    span = metric.bounds[1] - metric.bounds[0]
    return stats.paired(_clustered(changes, metric), (-span, span))


def _clustered(scored: Sequence[tuple[Outcome, float]], metric: Metric) -> stats.Clustered:
    """Each question's video or image, with a value whose plain mean is the metric."""
    kind = metric.macro_over
    if not (kind and scored):
        return [(outcome.group, score) for outcome, score in scored]
    classes = defaultdict(list)
    for outcome, score in scored:
        classes[outcome.labels[kind]].append(score)
    means = {name: fmean(scores) for name, scores in classes.items()}
    macro_mean = fmean(means.values())
    # The usual linearisation: these values have the macro average's mean and variance.
    values = []
    for outcome, score in scored:
        name = outcome.labels[kind]
        weight = len(scored) / (len(classes) * len(classes[name]))
        values.append((outcome.group, macro_mean + weight * (score - means[name])))
    return values
