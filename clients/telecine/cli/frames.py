"""`telecine frames`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import Decoder, Json, using_server_package
from telecine.errors import TelecineError


def frames(
    file: Annotated[Path, typer.Argument(help="A video.")],
    frames: Annotated[int, typer.Option(min=1, help="Frames to spread evenly.")],
    decoder: Decoder = "auto",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write DIR/<index>.png.")] = None,
    as_json: Json = False,
) -> None:
    """Show the frames that a decoder gives, with no model."""
    import asyncio

    if not file.is_file():
        raise TelecineError(f"no such file: {file}")
    with using_server_package():
        from telecine_server.decode.preview import preview

        result = asyncio.run(preview(file, frames, decoder, out))
    if as_json:
        print(json.dumps(result))
        return
    print(
        f"{len(result['frame_indices'])} of {result['frame_count']} frames, "
        f"{result['width']}x{result['height']}, by {result['decoder']} in {result['seconds']:.3f} s"
    )
    for index, seconds in zip(result["frame_indices"], result["timestamps"], strict=True):
        print(f"{index:8}  {seconds:10.3f} s")
