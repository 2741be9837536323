"""The `telecine` command. Each command imports what it needs when it runs, to start quickly."""

import gc
import io
import os
import sys

import typer

from telecine.cli import (
    ask,
    cache,
    compare,
    demo,
    doctor,
    evaluate,
    frames,
    judge,
    report,
    score,
    serve,
)
from telecine.cli.help import Command
from telecine.errors import TelecineError

app = typer.Typer(
    help="Serve video language models over gRPC, and evaluate them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=Command)(serve.serve)
app.command(cls=Command)(ask.ask)
app.command(cls=Command)(frames.frames)
app.command(cls=Command)(judge.judge)
app.command(cls=Command)(report.report)
app.command(cls=Command)(compare.compare)
app.command(cls=Command)(cache.cache)
app.command(cls=Command)(demo.demo)
app.command(cls=Command)(doctor.doctor)
app.add_typer(evaluate.app, name="eval")
app.add_typer(score.app, name="score")


def main() -> None:
    # Most objects live as long as the process, so frequent garbage collection only costs time.
    gc.set_threshold(50_000)
    # gRPC's own log would add lines to errors that are already worded for the user.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # gRPC's fork handlers now and then abort a child before it can exec, as Ray's children do.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot.
    try:
        sys.exit(app(standalone_mode=False))
    except typer.TyperException as error:
        # Left to itself, typer would put three lines of usage before the cause.
        message = error.format_message()
        print(message if message.startswith("Usage:") else f"telecine: {message}", file=sys.stderr)
        sys.exit(2)
    except (TelecineError, OSError) as error:
        sys.exit(f"telecine: {' '.join(str(error).split())}")
