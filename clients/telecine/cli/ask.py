"""`telecine ask`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from telecine.answer import Answer
from telecine.cli.common import Frames, Json
from telecine.errors import TelecineError
from telecine.query import DEFAULT_SERVER, Image, Message, Query, ServerPath, Video

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def ask(
    file: Annotated[Path, typer.Argument(help="A video or an image.")],
    question: Annotated[str, typer.Argument()],
    server: Annotated[str, typer.Option(metavar="HOST:PORT")] = DEFAULT_SERVER,
    frames: Frames = None,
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
    if is_image and frames not in (None, 1):
        raise TelecineError(f"--frames is for videos, and {file} is an image")
    query = Query(
        [Message([Image(source) if is_image else Video(source, frames), question])],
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
