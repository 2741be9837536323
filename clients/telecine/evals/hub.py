"""Data sets on the Hugging Face hub, kept in its usual cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from telecine.errors import TelecineError, first_line


def is_hub_name(data: Path) -> bool:
    """Whether a path has the form owner/name, and is not just a mistyped local file."""
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data.as_posix())
    is_table = data.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".parquet")
    return bool(has_form) and not is_table and not data.parent.exists()


def fetch(name: Path, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Downloads the matching files. Returns their folder, whose name is the revision."""
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                name.as_posix(), repo_type="dataset", revision=revision, allow_patterns=[*patterns]
            )
        )
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise TelecineError(
            f"{name} is not on this disk, and cannot be fetched from the hub: {first_line(error)}"
        ) from error
