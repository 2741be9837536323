"""Self-contained HTML pages: nothing in them is fetched, and only their own script runs."""

import base64
import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from telecine.evals.previews import read_preview
from telecine.evals.report import cells, charts
from telecine.evals.report.report import Report
from telecine.evals.scoring import estimate, label
from telecine.evals.stats import Estimate


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("telecine.evals.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (files("telecine.evals.report") / "templates" / "questions.js").read_text("utf-8")
    environment.policies["json.dumps_kwargs"] = {"sort_keys": False}
    environment.globals.update(
        cells=cells,
        charts=charts,
        label=label,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    environment.tests["estimate"] = lambda cell: isinstance(cell, Estimate)
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def run_page(report: Report) -> str:
    scorecard = report.scorecard
    headlines = []
    for metric in scorecard.metrics[:1]:  # A run with no references has none.
        for condition, outcomes in scorecard.conditions.items():
            if found := estimate(outcomes, metric):
                headlines.append((condition, metric.name, found))
    questions = list(_questions(report))
    previews = {}
    for group in dict.fromkeys(question["group"] for question in questions):
        if preview := read_preview(report.run, group):
            previews[group] = preview.model_dump()
    return render(
        "run.html",
        title=scorecard.title,
        subject=report.model,
        notices=report.notices,
        report=report,
        headlines=headlines,
        data={"questions": questions, "previews": previews},
    )


def _questions(report: Report) -> Iterator[dict[str, Any]]:
    scorecard = report.scorecard
    kinds = scorecard.breakdowns
    for condition, outcomes in scorecard.conditions.items():
        for outcome in outcomes:
            facets = {"result": outcome.status, "condition": label(condition)}
            facets |= {label(kind): outcome.labels.get(kind, "") for kind in kinds}
            facets["ending"] = "cut off" if report.run.is_cut_off(outcome.record_id) else ""
            notes = dict(outcome.notes)
            notes |= {
                metric.name: f"{100 * outcome.scores[metric.name]:.1f}"
                for metric in scorecard.metrics
                if not metric.is_binary and metric.name in outcome.scores
            }
            notes["error"] = report.failures.get(outcome.record_id, "")
            if record := report.run.latest.get(outcome.record_id):
                notes |= {"request": record.request_id, "prompt": record.prompt}
                if answer := record.answer:
                    choices = answer.choice_probabilities.items()
                    notes["probabilities"] = ", ".join(f"{c} {p:.3f}" for c, p in choices)
                    notes["thinking"] = answer.thinking
            texts = "id", "group", "question", "options", "reference", "response", "letter"
            yield {name: getattr(outcome, name) for name in texts} | {
                "facets": facets,
                "notes": {name: text for name, text in notes.items() if text},
            }
