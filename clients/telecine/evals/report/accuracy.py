"""Tables of scores, for any benchmark."""

from collections.abc import Iterator, Mapping, Sequence

from telecine.evals.scoring import (
    Cell,
    Metric,
    Outcome,
    Scorecard,
    Table,
    change,
    estimate,
    label,
    with_label,
)

_RADAR_LABELS = range(5, 13)


def overview(findings: Scorecard) -> Table:
    conditions = findings.conditions.values()
    rows: list[list[Cell]] = [
        [measure.name, *(estimate(outcomes, measure) for outcomes in conditions)]
        for measure in findings.measures
    ]
    rows.append(["questions", *(str(len(outcomes)) for outcomes in conditions)])
    for status in "unreadable", "failed", "not judged":
        counts = [sum(o.status == status for o in outcomes) for outcomes in conditions]
        if any(counts):
            rows.append([status, *map(str, counts)])
    caption = f"Out of 100, with 95% intervals. {findings.explanation}"
    return Table("Overall", ["", *map(label, findings.conditions)], rows, caption)


def breakdowns(findings: Scorecard) -> Iterator[Table]:
    for rank, measure in enumerate(findings.measures):
        for kind, labels in findings.breakdowns.items():
            yield _breakdown(findings, measure, kind, labels, is_detail=rank > 0)


def _breakdown(
    findings: Scorecard, measure: Metric, kind: str, labels: Sequence[str], is_detail: bool
) -> Table:
    rows = []
    for value in labels:
        parts = [with_label(outcomes, kind, value) for outcomes in findings.conditions.values()]
        count = sum(measure.name in outcome.scores for outcome in parts[0])
        rows.append([value, str(count), *(estimate(part, measure) for part in parts)])
    return Table(
        f"By {label(kind)}: {measure.name}",
        ["", "n", *map(label, findings.conditions)],
        rows,
        chart="radar" if len(labels) in _RADAR_LABELS and not is_detail else "bars",
        is_detail=is_detail,
    )


def changes(
    title: str,
    columns: Mapping[str, tuple[Sequence[Outcome], Sequence[Outcome]]],
    measure: Metric,
    kinds: Mapping[str, Sequence[str]],
) -> Table:
    """Each column is the questions before and after something changed."""
    rows: list[list[Cell]] = [["overall", *(change(*pair, measure) for pair in columns.values())]]
    for kind, labels in kinds.items():
        for value in labels:
            cells = (change(with_label(a, kind, value), b, measure) for a, b in columns.values())
            rows.append([f"{label(kind)}: {value}", *cells])
    caption = (
        f"Points of {measure.name}, on the same questions, with 95% intervals. "
        "Each p is of a paired two-sided test, not corrected for the number of rows."
    )
    return Table(title, ["", *columns], rows, caption)
