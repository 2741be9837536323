"""`telecine ask`."""

import json
import re
import sys
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from telecine.cli.common import Json
from telecine.cli.flags import with_flags
from telecine.errors import TelecineError
from telecine.options import Flags, FrameOptions, GenerationOptions
from telecine.types import DEFAULT_SERVER, Answer, Image, Message, Query, ServerPath

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_generation_option = partial(typer.Option, rich_help_panel="Generation")


@with_flags
def ask(
    file: Annotated[Path, typer.Argument(help="A video or an image.")],
    question: Annotated[str, typer.Argument(help="What to ask about it.")],
    *,
    server: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="Repeatable.", show_default=DEFAULT_SERVER),
    ] = None,
    on_server: Annotated[
        bool, typer.Option("--on-server", help="FILE is a path under the server's --media-root.")
    ] = False,
    sampling: Annotated[FrameOptions, Flags("Frames")],
    # With one query there is no run to protect, so the other ranges are left to the server.
    generation: Annotated[GenerationOptions, Flags("Generation", check_only=["max_tokens"])],
    choices: Annotated[
        str | None,
        _generation_option(metavar="A,B,C,D", help="Pick one of these, with probabilities."),
    ] = None,
    logprobs: Annotated[
        int | None,
        _generation_option(metavar="N", help="Show log-probabilities, with N alternatives."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Ask a running server about a video or an image.

    Examples:
      telecine ask clip.mp4 "What happens at the end?" --frames 16
      telecine ask sign.jpg "Is the shop open?" --choices Yes,No
    """
    from telecine.client import Client

    source = ServerPath(str(file)) if on_server else file
    is_image = file.suffix.lower() in _IMAGE_SUFFIXES
    if is_image and sampling != FrameOptions():
        raise TelecineError(f"{file} is an image, and the options that pick frames are for videos")
    media = Image(source) if is_image else sampling.video(source)
    query = Query(
        [Message([media, question])],
        choices=[] if choices is None else [choice.strip() for choice in choices.split(",")],
        logprobs=logprobs,
        **vars(generation),
    )
    with Client(server or DEFAULT_SERVER) as client:
        if as_json:
            answer = client.generate(query)
            print(json.dumps(_flatten(answer)))
        else:
            answer = _print_stream(client.stream(query))
        if answer.finish_reason == "length":
            notice = _cut_off(answer, client.info().max_model_len)
            if answer.thinking and not (answer.text.strip() or as_json):
                raise TelecineError(notice)
            print(f"telecine: {notice}", file=sys.stderr)


def _cut_off(answer: Answer, max_model_len: int) -> str:
    """Says where an answer was cut off, and what would let it finish."""
    tokens = answer.receipt.generated_tokens
    if answer.thinking and not answer.text.strip():
        cause = f"the model was still thinking after {tokens} tokens, and gave no answer"
    else:
        cause = f"the answer was cut off after {tokens} tokens"
    if answer.receipt.prompt_tokens + tokens >= max_model_len:
        return f"{cause}: the context is full, so take fewer frames or raise --max-model-len"
    return f"{cause}: raise --max-tokens"


def _print_stream(events: Iterable[str | Answer]) -> Answer:
    for event in events:
        if isinstance(event, str):
            print(_CONTROL_CODES.sub("", event), end="", flush=True)
    assert isinstance(event, Answer)
    _print_details(event)
    return event


def _print_details(answer: Answer) -> None:
    if answer.text or not answer.thinking:
        print()
    if answer.thinking:
        print(_CONTROL_CODES.sub("", f"thinking: {answer.thinking}"), file=sys.stderr)
    for choice, probability in answer.choice_probabilities.items():
        print(f"  {choice}  {probability:.3f}")
    for token in answer.logprobs:
        line = f"  {token.text!r} {token.logprob:.3f}"
        if token.likeliest:
            line += "  |" + "".join(f"  {t.text!r} {t.logprob:.3f}" for t in token.likeliest)
        print(line)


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
