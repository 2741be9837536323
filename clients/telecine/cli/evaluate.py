"""`telecine eval`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from telecine.cli import sampling
from telecine.errors import TelecineError
from telecine.query import DEFAULT_SERVER

if TYPE_CHECKING:
    from telecine.evals.video_mme.benchmark import Options

app = typer.Typer(help="Run a benchmark against a server.", no_args_is_help=True)


class Subtitles(StrEnum):
    without = "without"
    with_ = "with"
    both = "both"


@app.command("video-mme")
def video_mme(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="The data set's folder, zipped or unpacked.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")],
    server: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="Repeatable.", show_default=DEFAULT_SERVER),
    ] = None,
    frames: sampling.Frames = None,
    fps: sampling.Fps = None,
    rule: sampling.Rule = sampling.FrameRule.even,
    start: sampling.Start = 0.0,
    end: sampling.End = None,
    max_pixels: sampling.MaxPixels = None,
    keyframes: sampling.Keyframes = False,
    square_pixels: sampling.SquarePixels = False,
    subtitles: Subtitles = Subtitles.without,
    max_tokens: Annotated[int, typer.Option(min=1)] = 16,
    videos_at_once: Annotated[int, typer.Option(min=1, max=256, help="For each server.")] = 8,
) -> None:
    """Run Video-MME. The same command again resumes."""
    from telecine.evals.video_mme.benchmark import Options

    options = Options(frames, subtitles.value, max_tokens, videos_at_once, sampling.read(context))
    run_and_report("Video-MME", data, out, server or [DEFAULT_SERVER], options)


def run_and_report(
    title: str, data: Path, out: Path, servers: list[str], options: "Options"
) -> None:
    import asyncio

    from rich.console import Console

    from telecine.evals.display import failure_lines, plain, throughput_table
    from telecine.evals.video_mme.benchmark import evaluate
    from telecine.evals.video_mme.tables import accuracy_table

    summary = asyncio.run(evaluate(data, out, servers, options))
    columns = {
        condition.replace("_", " "): (scores.strict.everything, scores.official.everything)
        for condition, scores in summary.scores.items()
    }
    info, console = summary.server, Console()
    for line in failure_lines(summary.failures):
        console.print(line)
    console.print(plain(f"{info.model} on {info.engine}, {info.device}, {info.dtype}"), "\n")
    console.print(accuracy_table(title, columns), "", throughput_table(summary.throughput))
    if not summary.throughput.questions:
        raise TelecineError(f"every question failed: {next(iter(summary.failures.values()))}")
