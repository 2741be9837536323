"""`telecine score`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import Json
from telecine.cli.help import Command
from telecine.errors import TelecineError

app = typer.Typer(help="Score a results file.", no_args_is_help=True)


@app.command("video-mme", cls=Command)
def video_mme(
    results: Annotated[Path, typer.Argument(help="A file in the official format.")],
    as_json: Json = False,
) -> None:
    """Official and strict Video-MME accuracy.

    Example:
      telecine score video-mme runs/first/results.with_subtitles.json
    """
    from telecine.evals.tasks.video_mme.scoring import accuracy_json, accuracy_table, score_file

    outcomes = score_file(results)
    if as_json:
        print(json.dumps(accuracy_json(outcomes)))
        return

    from telecine.evals.report.terminal import show_tables

    show_tables([accuracy_table(outcomes)])


@app.command("contextual", cls=Command)
def contextual(
    judgments: Annotated[Path, typer.Argument(help="A file in the official format.")],
    data: Annotated[Path, typer.Option(metavar="TABLE", help="The items, for their categories.")],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="If it has several.")] = None,
    ratings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also measure agreement with these ratings.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Official and strict ConTextual acceptance.

    Example:
      telecine score contextual runs/val/judgments.json --data contextual_val.csv
    """
    from telecine.evals.tasks.contextual.dataset import read_source
    from telecine.evals.tasks.contextual.judgments import (
        acceptance_json,
        acceptance_table,
        read_judgments,
        score_judgments,
    )
    from telecine.evals.tasks.contextual.ratings import Agreement, agreement_table, read_ratings

    verdicts = read_judgments(judgments, model)
    items = read_source(data).instructions
    urls = {item.image_url for item in items}
    if not verdicts.keys() & urls:
        raise TelecineError(f"none of the {len(verdicts)} judgments in {judgments} is of {data}")
    outcomes = score_judgments(items, verdicts)
    others = len(verdicts.keys() - urls)
    result = acceptance_json(outcomes) | {"not_in_table": others}
    tables = [acceptance_table(outcomes)]
    if ratings:
        agreement = Agreement.of(verdicts, read_ratings(ratings, model, urls))
        result["agreement"] = vars(agreement)
        tables.append(agreement_table({judgments.name: agreement}))
    if as_json:
        print(json.dumps(result))
        return

    from telecine.evals.report.terminal import show

    notices = [f"{others} judgments are of items that are not in the table."] if others else []
    show("ConTextual", str(judgments), notices, tables)
