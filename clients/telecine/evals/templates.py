"""Prompts with named blanks, such as {question}. Every other brace is plain text."""

import re
from collections.abc import Sequence
from pathlib import Path

from telecine.errors import TelecineError
from telecine.evals.files import read_text


def read_template(path: Path, needed: Sequence[str]) -> str:
    template = read_text(path).strip()
    if missing := [f"{{{name}}}" for name in needed if f"{{{name}}}" not in template]:
        raise TelecineError(f"the prompt in {path} has no {' or '.join(missing)}")
    return template


def fill(template: str, **values: str) -> str:
    """Fills the blanks in one pass, so that a blank's name inside a value stays as it is."""
    return re.sub(r"\{(\w+)\}", lambda blank: values.get(blank[1], blank[0]), template)
