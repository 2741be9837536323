"""`telecine demo`."""

import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import using_server_package
from telecine.cli.report import check_answered, show_report
from telecine.cli.serve import Engine
from telecine.errors import TelecineError

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def demo(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the data, the runs and their pages here."),
    ] = None,
    engine: Engine = Engine.auto,
) -> None:
    """Make a few clips and pictures, serve a small model, evaluate it and print the reports.

    Example:
      telecine demo --out demo/
    """
    if out and out.exists() and any(out.iterdir()):
        raise TelecineError(f"{out} is not empty: choose another --out")
    for stop in signal.SIGTERM, signal.SIGHUP:
        signal.signal(stop, signal.default_int_handler)  # Or the server would be left running.
    with using_server_package(), tempfile.TemporaryDirectory(prefix="telecine-demo-") as scratch:
        from telecine.demo import clips, signs
        from telecine.demo.local_server import local_server

        folder = out or Path(scratch)
        clips.write_dataset(folder / "data")
        signs.write_dataset(folder / "contextual-data")
        print(f"Starting a server for {MODEL}. The first run downloads 1 GB.", file=sys.stderr)
        with local_server(MODEL, "--engine", engine.value, "--cache-dir", scratch) as server:
            _evaluate(folder, server.address, is_kept=bool(out))


def _evaluate(folder: Path, address: str, is_kept: bool) -> None:
    import asyncio

    from telecine.evals.evaluation import evaluate
    from telecine.evals.generation import Generation
    from telecine.evals.multiple_choice import options as video
    from telecine.evals.options import ModelOptions
    from telecine.evals.tasks.contextual import benchmark as contextual
    from telecine.evals.tasks.contextual.options import ItemRunOptions
    from telecine.evals.tasks.video_mme.benchmark import VideoMME
    from telecine.options import FrameOptions

    # Nothing would restart the demo's server, so neither run waits for it to come back.
    model = ModelOptions(servers=[address])
    clip_options = video.Options(
        model=model,
        sampling=FrameOptions(frames=4),
        subtitles="both",
        run=video.VideoRunOptions(reconnect_seconds=0),
    )
    clips = VideoMME(folder / "data", clip_options)
    clips.title = "Demo clips made by telecine. This is not Video-MME."
    sign_options = contextual.Options(
        model=model,
        generation=Generation(max_tokens=24),
        run=ItemRunOptions(reconnect_seconds=0, at_once=8),
    )
    signs = contextual.ConTextual(folder / "contextual-data", sign_options)
    signs.title = "Demo pictures made by telecine. This is not ConTextual."
    for benchmark, run in (clips, "run"), (signs, "contextual-run"):
        report = asyncio.run(evaluate(benchmark, folder / run))
        show_report(report, is_kept)
        check_answered(report)
