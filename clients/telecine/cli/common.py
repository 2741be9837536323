"""Options and error handling that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from telecine.errors import TelecineError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Decoder = Annotated[str, typer.Option(metavar="NAME", help="auto, pyav, nvdec, dali or decord.")]


@contextmanager
def using_server_package() -> Iterator[None]:
    """For the commands that run the server's code in this process."""
    from telecine_server.errors import ServerError

    try:
        yield
    except ServerError as error:
        raise TelecineError(str(error)) from error
    except ModuleNotFoundError as error:
        raise TelecineError(
            f"this command needs telecine's server extra, and {error.name} is not installed"
        ) from error
