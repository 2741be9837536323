"""Reading users' files and writing a run's, with errors that name the file."""

import json
import zipfile
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from telecine.errors import TelecineError


def read_text(path: Path | zipfile.Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TelecineError(f"{path} is not UTF-8 text: save it again as UTF-8") from error
    except (OSError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise TelecineError(f"cannot read {path}: {reason}") from error


def write_json(path: Path, content: Any) -> None:
    """A reader sees the old file or the new one, never part of either."""
    draft = path.with_name(f".{path.name}.draft")
    # ASCII only, because the official scorer opens results in the locale's encoding.
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)


def first_fault(error: ValidationError, item: str) -> str:
    """Such as "video 3, questions 2, answer: Field required", counting from 1."""
    fault = error.errors()[0]
    steps = [f" {step + 1}" if isinstance(step, int) else f", {step}" for step in fault["loc"]]
    return f"{item}{''.join(steps)}: {fault['msg']}" if steps else fault["msg"]
