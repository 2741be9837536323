"""`telecine compare`."""

import json
from typing import Annotated

import typer

from telecine.cli.common import Json
from telecine.cli.report import Run


def compare(
    first: Run,
    second: Run,
    condition: Annotated[
        str | None,
        typer.Option(metavar="NAME[,NAME]", help="One for both runs, or one for each."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Test whether two runs differ, and list the questions that flipped.

    Examples:
      telecine compare runs/base runs/tuned
      telecine compare runs/a runs/a --condition without_subtitles,with_subtitles
    """
    from telecine.evals.comparison import Comparison
    from telecine.evals.report.terminal import show

    comparison = Comparison.of(first, second, condition)
    if as_json:
        print(json.dumps(comparison.as_json()))
        return
    title = comparison.first.scorecard.title
    show(title, f"first: {first}, second: {second}", comparison.notices, comparison.tables())
