"""Tables of scores, for any benchmark."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from telecine.evals.scoring import (
    Cell,
    Metric,
    Outcome,
    Scorecard,
    Table,
    estimate,
    label,
    paired_difference,
    with_label,
)

_RADAR_LABELS = range(5, 13)


def overview_table(scorecard: Scorecard, is_cut_off: Callable[[str], bool]) -> Table:
    conditions = scorecard.conditions.values()
    rows: list[list[Cell]] = [
        [metric.name, *(estimate(outcomes, metric) for outcomes in conditions)]
        for metric in scorecard.metrics
    ]
    rows.append(["questions", *(str(len(outcomes)) for outcomes in conditions)])
    tallies = {
        status: [sum(o.status == status for o in outcomes) for outcomes in conditions]
        for status in ("unreadable", "failed", "not judged")
    }
    tallies["cut off"] = [sum(is_cut_off(o.record_id) for o in outcomes) for outcomes in conditions]
    rows += [[name, *map(str, counts)] for name, counts in tallies.items() if any(counts)]
    caption = f"Out of 100, with 95% intervals. {scorecard.explanation}"
    return Table("Overall", ["", *map(label, scorecard.conditions)], rows, caption)


def breakdown_tables(scorecard: Scorecard) -> Iterator[Table]:
    for rank, metric in enumerate(scorecard.metrics):
        for kind, values in scorecard.breakdowns.items():
            yield _breakdown(scorecard, metric, kind, values, is_detail=rank > 0)


def _breakdown(
    scorecard: Scorecard, metric: Metric, kind: str, values: Sequence[str], is_detail: bool
) -> Table:
    rows = []
    for value in values:
        parts = [with_label(outcomes, kind, value) for outcomes in scorecard.conditions.values()]
        count = sum(metric.name in outcome.scores for outcome in parts[0])
        rows.append([value, str(count), *(estimate(part, metric) for part in parts)])
    return Table(
        f"By {label(kind)}: {metric.name}",
        ["", "n", *map(label, scorecard.conditions)],
        rows,
        chart="radar" if len(values) in _RADAR_LABELS and not is_detail else "bars",
        is_detail=is_detail,
    )


def difference_table(
    title: str,
    columns: Mapping[str, tuple[Sequence[Outcome], Sequence[Outcome]]],
    metric: Metric,
    kinds: Mapping[str, Sequence[str]],
) -> Table:
    """Each column is the questions before and after something changed."""
    overall = [paired_difference(before, after, metric) for before, after in columns.values()]
    rows: list[list[Cell]] = [["overall", *overall]]
    for kind, values in kinds.items():
        for value in values:
            cells = (
                paired_difference(with_label(a, kind, value), b, metric)
                for a, b in columns.values()
            )
            rows.append([f"{label(kind)}: {value}", *cells])
    caption = (
        f"Points of {metric.name}, on the same questions, with 95% intervals. "
        "Each p is of a paired two-sided test, not corrected for the number of rows."
    )
    return Table(title, ["", *columns], rows, caption)
