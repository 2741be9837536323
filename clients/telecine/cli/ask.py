"""`telecine ask`."""

import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from telecine.cli import sampling
from telecine.cli.common import Json, named_values
from telecine.errors import TelecineError
from telecine.types import DEFAULT_SERVER, Answer, Image, Message, Query, ServerPath, Video

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def ask(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A video or an image.")],
    question: Annotated[str, typer.Argument()],
    server: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="Repeatable.", show_default=DEFAULT_SERVER),
    ] = None,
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
    max_tokens: Annotated[
        int | None, typer.Option(min=1, show_default="256, or 8192 if the model thinks")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = 1.0,
    min_p: Annotated[float, typer.Option(help="Drop tokens under this share of the best.")] = 0.0,
    presence_penalty: Annotated[float, typer.Option(help="On tokens in the answer.")] = 0.0,
    repetition_penalty: Annotated[float, typer.Option(help="On the prompt's too.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this. Repeatable.")] = None,
    logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="Show log-probabilities, with N alternatives.")
    ] = None,
    thinking: Annotated[
        bool | None, typer.Option(help="Think first.", show_default="the chat template's choice")
    ] = None,
    template_option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A variable of the chat template. Repeatable."),
    ] = None,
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
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        presence_penalty=presence_penalty,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or (),
        logprobs=logprobs,
        thinking=thinking,
        template_options=named_values("--template-option", template_option),
    )
    with Client(server or DEFAULT_SERVER) as client:
        if as_json:
            print(json.dumps(_flatten(client.generate(query))))
            return
        for event in client.stream(query):
            if isinstance(event, str):
                print(_CONTROL_CODES.sub("", event), end="", flush=True)
            else:
                _print_details(event)


def _print_details(answer: Answer) -> None:
    print()
    if answer.thinking:
        print(_CONTROL_CODES.sub("", f"thinking: {answer.thinking}"), file=sys.stderr)
        if answer.finish_reason == "length" and not answer.text:
            print("The model was still thinking at its limit: raise --max-tokens", file=sys.stderr)
    for choice, probability in answer.choice_probabilities.items():
        print(f"  {choice}  {probability:.3f}")
    for token in answer.logprobs:
        likeliest = "".join(f"  {other.text!r} {other.logprob:.3f}" for other in token.likeliest)
        print(f"  {token.text!r} {token.logprob:.3f}{likeliest and '  |'}{likeliest}")


def _flatten(answer: Answer) -> dict[str, Any]:
    fields = asdict(answer)
    receipt = fields.pop("receipt")
    (media,) = receipt.pop("media")
    plan = media.pop("plan") or {"frame_indices": [], "timestamps": []}
    del receipt["prompt_token_ids"]
    for name in "choice_probabilities", "logprobs", "thinking":
        if not fields[name]:
            del fields[name]
    return {**fields, **receipt, **media, **plan}
