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
    findings, estimates = report.findings, list(_estimates(report.findings))
    write_json(
        run.path / "summary.json",
        {
            "format_version": FORMAT_VERSION,
            "settings": {**run.settings, **findings.settings},
            "server": run.about.server and asdict(run.about.server),
            "notices": report.notices,
            **findings.summary,
            "estimates": [dict(zip(_ESTIMATE_COLUMNS, row, strict=True)) for row in estimates],
            "throughput": asdict(report.speed),
            "failures": run.failures,
        },
    )
    text = markdown(findings.title, report.model, report.notices, report.tables)
    write_text(run.path / "report.md", text)
    write_csv(run.path / "scores.csv", _ESTIMATE_COLUMNS, estimates)
    _write_questions(report)
    write_text(run.path / "report.html", run_page(report))
    return report


def _estimates(findings: Scorecard) -> Iterator[tuple[Any, ...]]:
    for condition, outcomes in findings.conditions.items():
        parts = [("overall", "", list(outcomes))] + [
            (kind, label, with_label(outcomes, kind, label))
            for kind, labels in findings.breakdowns.items()
            for label in labels
        ]
        for measure in findings.measures:
            for kind, label, part in parts:
                if found := estimate(part, measure):
                    yield condition, measure.name, kind, label, *vars(found).values()


def _write_questions(report: Report) -> None:
    conditions, measures = report.findings.conditions, [m.name for m in report.findings.measures]
    kinds = list(dict.fromkeys(k for each in conditions.values() for o in each for k in o.labels))
    texts = "question", "reference", "response", "letter", "status"
    failures = report.run.failures
    rows = (
        [
            *(condition, outcome.id, outcome.group),
            *(outcome.labels.get(kind) for kind in kinds),
            *(getattr(outcome, name) for name in texts),
            *(outcome.scores.get(name) for name in measures),
            failures.get(outcome.record_id),
        ]
        for condition, outcomes in conditions.items()
        for outcome in outcomes
    )
    columns = "condition", "id", "group", *kinds, *texts, *measures, "error"
    write_csv(report.run.path / "questions.csv", columns, rows)
