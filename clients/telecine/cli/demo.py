"""`telecine demo`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import using_server_package
from telecine.cli.evaluate import run_and_report
from telecine.cli.serve import Engine
from telecine.errors import TelecineError

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TITLE = "Demo clips made by telecine. This is not Video-MME."


def demo(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the clips in DIR/data and the run in DIR/run."),
    ] = None,
    engine: Engine = Engine.auto,
) -> None:
    """Make a few clips, serve a small model, evaluate it and print the report."""
    if out and out.exists() and any(out.iterdir()):
        raise TelecineError(f"{out} is not empty: choose another --out")
    with using_server_package(), tempfile.TemporaryDirectory(prefix="telecine-demo-") as scratch:
        from telecine.demo.clips import write_dataset
        from telecine.demo.local_server import local_server
        from telecine.evals.video_mme.benchmark import Options

        folder = out or Path(scratch)
        write_dataset(folder / "data")
        print(f"Starting a server for {MODEL}. The first run downloads 1 GB.", file=sys.stderr)
        with local_server(MODEL, "--engine", engine.value, "--cache-dir", scratch) as server:
            options = Options(frames=4, subtitles="both")
            run_and_report(TITLE, folder / "data", folder / "run", [server.address], options)
