"""`telecine eval`."""

import typer

from telecine.cli import contextual, video_mme

app = typer.Typer(help="Run a benchmark against a server.", no_args_is_help=True)
app.command("video-mme")(video_mme.video_mme)
app.command("contextual")(contextual.contextual)
