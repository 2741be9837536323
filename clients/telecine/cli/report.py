"""`telecine report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from telecine.errors import TelecineError

if TYPE_CHECKING:
    from telecine.evals.report.report import Report

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A finished run's folder.")]


def report(run: Run) -> None:
    """Print a run's report, and write it again as HTML, Markdown and CSV.

    Example:
      telecine report runs/first
    """
    from telecine.evals import store
    from telecine.evals.report.files import write_report

    show_report(write_report(store.Run(run)))


def show_report(report: "Report", is_kept: bool = True) -> None:
    from telecine.evals.report.terminal import show

    show(report.scorecard.title, report.model, report.notices, report.tables)
    if is_kept:
        print(f"The full report is {report.run.path / 'report.html'}", file=sys.stderr)


def check_answered(report: "Report") -> None:
    if not any(record.answer for record in report.run.latest.values()):
        raise TelecineError(f"every question failed: {next(iter(report.failures.values()))}")
