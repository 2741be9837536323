"""`telecine ask`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from telecine.answer import Answer
from telecine.cli import sampling
from telecine.cli.common import Json
from telecine.errors import TelecineError
from telecine.query import DEFAULT_SERVER, Image, Message, Query, ServerPath, Video

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def ask(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A video or an image.")],
    question: Annotated[str, typer.Argument()],
    server: Annotated[str, typer.Option(metavar="HOST:PORT")] = DEFAULT_SERVER,
    frames: sampling.Frames = None,
    fps: sampling.Fps = None,
    rule: sampling.Rule = sampling.FrameRule.even,
    times: sampling.Times = None,
    start: sampling.Start = 0.0,
    end: sampling.End = None,
    max_pixels: sampling.MaxPixels = None,
    keyframes: sampling.Keyframes = False,
    square_pixels: sampling.SquarePixels = False,
    choices: Annotated[
        str | None, typer.Option(metavar="A,B,C,D", help="Pick one of these, with probabilities.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, show_default="256")] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    on_server: Annotated[
        bool, typer.Option("--on-server", help="FILE is a path under the server's --media-root.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Ask a running server about a video or an image."""
    from telecine.client import Client

    source = ServerPath(str(file)) if on_server else file
    is_image = file.suffix.lower() in _IMAGE_SUFFIXES
    video = Video(source, frames, **vars(sampling.read(context)))
    if is_image and video != Video(source):
        raise TelecineError(f"{file} is an image, and the options that pick frames are for videos")
    query = Query(
        [Message([Image(source) if is_image else video, question])],
        choices=[] if choices is None else [choice.strip() for choice in choices.split(",")],
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
    )
    with Client(server) as client:
        if as_json:
            print(json.dumps(_flatten(client.generate(query))))
            return
        for event in client.stream(query):
            if isinstance(event, str):
                print(_CONTROL_CODES.sub("", event), end="", flush=True)
                continue
            print()
            for choice, probability in event.choice_probabilities.items():
                print(f"  {choice}  {probability:.3f}")


def _flatten(answer: Answer) -> dict[str, Any]:
    fields = asdict(answer)
    receipt = fields.pop("receipt")
    (media,) = receipt.pop("media")
    plan = media.pop("plan") or {"frame_indices": [], "timestamps": []}
    del receipt["prompt_token_ids"]
    if not answer.choice_probabilities:
        del fields["choice_probabilities"]
    return {**fields, **receipt, **media, **plan}
