"""Reading users' files and writing a run's, with errors that name the file."""

import json
import uuid
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blake3 import blake3
from pydantic import TypeAdapter, ValidationError

from telecine.errors import TelecineError

File = Path | zipfile.Path

_CANONICAL = json.JSONEncoder(sort_keys=True)


def read_text(path: File) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TelecineError(f"{path} is not UTF-8 text: save it again as UTF-8") from error
    except (OSError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise TelecineError(f"cannot read {path}: {reason}") from error


def read_json[T](path: Path, schema: TypeAdapter[T], what: str) -> T:
    try:
        return schema.validate_json(read_text(path))
    except ValidationError as error:
        raise TelecineError(f"{path} is not {what}: {describe_invalid(error, 'at')}") from error


def write_bytes(path: Path, content: bytes) -> None:
    """Writes atomically: a reader sees the old file or the new one, never part of either."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_json(path: Path, content: Any) -> None:
    # ASCII only, because the official scorer opens results in the locale's encoding.
    write_text(path, json.dumps(content, indent=1) + "\n")


def digest(*parts: object) -> str:
    """Hashes values as JSON. Sorting by it is a seeded shuffle that no Python release changes."""
    return blake3(_CANONICAL.encode(parts).encode()).hexdigest()


def abbreviate(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (", …" if len(names) > limit else "")


def describe_invalid(error: ValidationError, item: str) -> str:
    """The first error, such as "video 3, questions 2, answer: Field required", counting from 1."""
    fault = error.errors()[0]
    steps = [f" {step + 1}" if isinstance(step, int) else f", {step}" for step in fault["loc"]]
    return f"{item}{''.join(steps)}: {fault['msg']}" if steps else fault["msg"]
