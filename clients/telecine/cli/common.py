"""Options and error handling that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from telecine.errors import TelecineError

CACHE, DECODING = "Cache", "Decoding"  # Headings in the help.

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Decoder = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="auto, pyav, nvdec, dali or decord.", rich_help_panel=DECODING
    ),
]
CacheDir = Annotated[
    Path | None,
    typer.Option(
        help="For visual tokens, transcripts and uploads.",
        show_default="~/.cache/telecine",
        rich_help_panel=CACHE,
    ),
]


@contextmanager
def using_server_package() -> Iterator[None]:
    """Words the server package's errors, and its absence, for a command that runs its code."""
    from telecine_media.errors import UserFacingError

    try:
        yield
    except UserFacingError as error:
        raise TelecineError(str(error)) from error
    except ModuleNotFoundError as error:
        raise TelecineError(
            f"this command needs telecine's server extra, and {error.name} is not installed"
        ) from error
