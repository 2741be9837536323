"""`telecine frames`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import Decoder, Json, using_server_package
from telecine.cli.flags import with_flags
from telecine.errors import TelecineError
from telecine.options import Flags, FrameOptions


@with_flags
def frames(
    file: Annotated[Path, typer.Argument(help="A video.")],
    sampling: Annotated[FrameOptions, Flags("Frames")],
    decoder: Decoder = "auto",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write DIR/<index>.png.")] = None,
    as_json: Json = False,
) -> None:
    """Show the frames that a decoder gives, with no model.

    Example:
      telecine frames clip.mp4 --frames 8 --out frames/
    """
    import asyncio

    from telecine._transport.wire import sampling_fields

    if not file.is_file():
        raise TelecineError(f"no such file: {file}")
    with using_server_package():
        from telecine_media.export import export_frames
        from telecine_media.frame_sampling import FrameSampling

        fields = sampling_fields(sampling.video(file))
        result = asyncio.run(export_frames(file, FrameSampling(**fields), decoder, out))
    if as_json:
        print(json.dumps(result))
        return
    print(
        f"{len(result['frame_indices'])} of {result['frame_count']} frames, "
        f"{result['width']}x{result['height']}, by {result['decoder']} in {result['seconds']:.3f} s"
    )
    for index, seconds in zip(result["frame_indices"], result["timestamps"], strict=True):
        print(f"{index:8}  {seconds:10.3f} s")
