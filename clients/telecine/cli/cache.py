"""`telecine cache`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from telecine.cli.common import CacheDir, Json
from telecine.options import cache_folder

# Each kind's folders, in every format version. Nothing else under the cache folder is touched.
_KINDS = {"tokens": "tokens-v*", "transcripts": "transcripts-v*", "uploads": "uploads-v*"}
_EVICTED = "evicted-v*"


class Action(StrEnum):
    show = "show"
    clear = "clear"


def cache(
    action: Annotated[Action, typer.Argument()] = Action.show,
    cache_dir: CacheDir = None,
    uploads: Annotated[bool, typer.Option("--uploads", help="Clear uploaded files too.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear the visual tokens and transcripts that this host's servers keep on disk.

    Examples:
      telecine cache
      telecine cache clear --uploads
    """
    folder = cache_folder(cache_dir)
    if action == Action.clear:
        patterns = [pattern for kind, pattern in _KINDS.items() if uploads or kind != "uploads"]
        for pattern in (*patterns, _EVICTED):
            for path, _ in _files(folder, pattern):
                path.unlink(missing_ok=True)
    sizes = {kind: [size for _, size in _files(folder, each)] for kind, each in _KINDS.items()}
    if as_json:
        held = {kind: {"entries": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        print(json.dumps({"folder": str(folder), **held}))
        return
    print(folder)
    for kind, each in sizes.items():
        print(f"  {kind:<12}{len(each):>8} entries{sum(each) / 1e6:>12,.1f} MB")


def _files(folder: Path, pattern: str) -> Iterator[tuple[Path, int]]:
    """Each file with its size. Names that start with a dot are still being written."""
    for path in folder.glob(f"{pattern}/[!.]*"):
        with suppress(FileNotFoundError):
            if path.is_file() and path.parent.name.rpartition("-v")[2].isdigit():
                yield path, path.stat().st_size
