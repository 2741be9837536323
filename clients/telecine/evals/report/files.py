"""Writes a run's summary and reports."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from telecine.evals.files import write_json, write_text
from telecine.evals.report.page import run_page
from telecine.evals.report.report import Report
from telecine.evals.report.text import markdown, write_csv
from telecine.evals.scoring import Scorecard, estimate, with_label
from telecine.evals.store import FORMAT_VERSION, Run

_ESTIMATE_COLUMNS = "condition", "measure", "by", "label", "value", "low", "high", "count"


def write_report(run: Run) -> Report:
    report = Report.of(run)
    scorecard, estimates = report.scorecard, list(_estimates(report.scorecard))
    write_json(
        run.path / "summary.json",
        {
            "format_version": FORMAT_VERSION,
            "settings": {**run.settings, **scorecard.settings},
            "server": asdict(run.metadata.server) if run.metadata.server else None,
            "notices": report.notices,
            **scorecard.summary,
            "estimates": [dict(zip(_ESTIMATE_COLUMNS, row, strict=True)) for row in estimates],
            "throughput": asdict(report.speed),
            "failures": report.failures,
            "cut_off": [
                key for o in scorecard.outcomes for key in o.record_ids if run.is_cut_off(key)
            ],
        },
    )
    text = markdown(scorecard.title, report.model, report.notices, report.tables)
    write_text(run.path / "report.md", text)
    write_csv(run.path / "scores.csv", _ESTIMATE_COLUMNS, estimates)
    _write_questions(report)
    write_text(run.path / "report.html", run_page(report))
    return report


def _estimates(scorecard: Scorecard) -> Iterator[tuple[Any, ...]]:
    for condition, outcomes in scorecard.conditions.items():
        parts = [("overall", "", list(outcomes))] + [
            (kind, value, with_label(outcomes, kind, value))
            for kind, values in scorecard.breakdowns.items()
            for value in values
        ]
        for metric in scorecard.metrics:
            for kind, value, part in parts:
                if found := estimate(part, metric):
                    yield condition, metric.name, kind, value, *vars(found).values()


def _write_questions(report: Report) -> None:
    conditions, metrics = report.scorecard.conditions, [m.name for m in report.scorecard.metrics]
    kinds = list(dict.fromkeys(k for each in conditions.values() for o in each for k in o.labels))
    texts = "question", "reference", "response", "letter", "status"
    rows = (
        [
            *(condition, outcome.id, outcome.group),
            *(outcome.labels.get(kind) for kind in kinds),
            *(getattr(outcome, name) for name in texts),
            *(outcome.scores.get(name) for name in metrics),
            next(filter(None, map(report.failures.get, outcome.record_ids)), None),
            int(report.run.is_cut_off(outcome.record_id)),
        ]
        for condition, outcomes in conditions.items()
        for outcome in outcomes
    )
    columns = "condition", "id", "group", *kinds, *texts, *metrics, "error", "cut_off"
    write_csv(report.run.path / "questions.csv", columns, rows)
