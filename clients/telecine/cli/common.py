"""Options and error handling that several commands share."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from telecine.errors import TelecineError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Decoder = Annotated[str, typer.Option(metavar="NAME", help="auto, pyav, nvdec, dali or decord.")]
CacheDir = Annotated[
    Path | None,
    typer.Option(
        help="For visual tokens, transcripts and uploads.", show_default="~/.cache/telecine"
    ),
]


def cache_folder(given: Path | None) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (given or user_cache / "telecine").absolute()


def named_values(option: str, pairs: list[str] | None) -> dict[str, Any]:
    """From NAME=VALUE texts. A value is JSON if it reads as JSON, and else text."""
    values = {}
    for pair in pairs or []:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise TelecineError(f"{option} takes NAME=VALUE, not {pair!r}")
        try:
            values[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            values[name] = text
    return values


@contextmanager
def using_server_package() -> Iterator[None]:
    """For the commands that run the server's code in this process."""
    from telecine_media.errors import UserFacingError

    try:
        yield
    except UserFacingError as error:
        raise TelecineError(str(error)) from error
    except ModuleNotFoundError as error:
        raise TelecineError(
            f"this command needs telecine's server extra, and {error.name} is not installed"
        ) from error
