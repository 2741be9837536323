"""The options that say which frames to take."""

from enum import StrEnum
from typing import Annotated

import typer

from telecine.errors import TelecineError
from telecine.types import Sampling


class FrameRule(StrEnum):
    even = "even"
    video_mme = "video-mme"


Frames = Annotated[int | None, typer.Option(min=1, help="How many frames; with --fps, at most.")]
Fps = Annotated[float | None, typer.Option(help="Frames a second.")]
Rule = Annotated[FrameRule, typer.Option(help="How --frames spreads them.")]
Times = Annotated[str | None, typer.Option(metavar="1.5,20", help="The frames at these seconds.")]
Start = Annotated[float, typer.Option(metavar="SECONDS", help="Take no frame before this.")]
End = Annotated[float | None, typer.Option(metavar="SECONDS", help="Take no frame from this on.")]
MaxPixels = Annotated[int | None, typer.Option(min=1, help="Shrink each frame to this many.")]
Keyframes = Annotated[
    bool, typer.Option("--keyframes", help="Take the nearest keyframes: faster, and not exact.")
]
SquarePixels = Annotated[bool, typer.Option("--square-pixels", help="Correct non-square pixels.")]


def read(context: typer.Context) -> Sampling:
    """From the command's options of the same names."""
    options = {name: context.params[name] for name in vars(Sampling()) if name in context.params}
    text = options.pop("times", None)
    try:
        times = () if text is None else tuple(float(time) for time in text.split(","))
    except ValueError as error:
        raise TelecineError(f"--times takes seconds such as 1.5,20, not {text!r}") from error
    return Sampling(times=times, **options)
