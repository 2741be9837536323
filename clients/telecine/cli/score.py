"""`telecine score`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import Json
from telecine.cli.contextual import Ratings
from telecine.errors import TelecineError

app = typer.Typer(help="Score a results file.", no_args_is_help=True)


@app.command("video-mme")
def video_mme(
    results: Annotated[Path, typer.Argument(help="A file in the official format.")],
    as_json: Json = False,
) -> None:
    """Official and strict Video-MME accuracy."""
    from telecine.evals.tasks.video_mme.results import read_results
    from telecine.evals.tasks.video_mme.scoring import score

    scores = score(read_results(results))
    if as_json:
        print(json.dumps(scores.as_json()))
        return

    from rich.console import Console

    from telecine.evals.tasks.video_mme.tables import by_duration_table

    Console().print(by_duration_table("Video-MME", scores))


@app.command("contextual")
def contextual(
    judgments: Annotated[Path, typer.Argument(help="A file in the official format.")],
    data: Annotated[Path, typer.Option(metavar="TABLE", help="The items, for their categories.")],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="If it has several.")] = None,
    ratings: Ratings = None,
    as_json: Json = False,
) -> None:
    """Official and strict ConTextual acceptance."""
    from telecine.evals.tasks.contextual.dataset import read_source
    from telecine.evals.tasks.contextual.judgments import Acceptance, read_judgments
    from telecine.evals.tasks.contextual.ratings import Agreement, agreement_table, read_ratings

    marks, items = read_judgments(judgments, model), read_source(data).instructions
    urls = {item.image_url for item in items}
    if not marks.keys() & urls:
        raise TelecineError(f"none of the {len(marks)} judgments in {judgments} is of {data}")
    # As in a run: where only some items have a reference, the others could not be judged.
    scored = [item for item in items if item.response or item.image_url in marks]
    acceptance = Acceptance.of(scored if any(item.response for item in items) else items, marks)
    others = len(marks.keys() - urls)
    result, tables = acceptance.as_json() | {"not_in_table": others}, [acceptance.table()]
    if ratings:
        agreement = Agreement.of(marks, read_ratings(ratings, model, urls))
        result["agreement"] = vars(agreement)
        tables.append(agreement_table({judgments.name: agreement}))
    if as_json:
        print(json.dumps(result))
        return

    from telecine.evals.report.terminal import show

    notices = [f"{others} judgments are of items that are not in the table."] if others else []
    show("ConTextual", str(judgments), notices, tables)
