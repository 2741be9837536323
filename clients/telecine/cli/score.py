"""`telecine score`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import Json

app = typer.Typer(help="Score a results file.", no_args_is_help=True)


@app.command("video-mme")
def video_mme(
    results: Annotated[Path, typer.Argument(help="A file in the official format.")],
    as_json: Json = False,
) -> None:
    """Official and strict Video-MME accuracy."""
    from telecine.evals.video_mme.results import read_results
    from telecine.evals.video_mme.scoring import score

    scores = score(read_results(results))
    if as_json:
        print(json.dumps(scores.as_json()))
        return

    from rich.console import Console

    from telecine.evals.video_mme.tables import by_duration_table

    Console().print(by_duration_table("Video-MME", scores))
