"""Changes a request to suit an endpoint that refuses some of its fields."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from telecine.evals.backends.faults import ErrorReply, Fault
from telecine.types import QUERY_DEFAULTS, Query

_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


def refused_fields(error: ErrorReply, fields: Collection[str]) -> list[str]:
    """Returns those of a request's fields that an error objects to."""
    if error.status not in (400, 422) or error.fault is not Fault.OTHER:
        return []
    if error.param in fields:
        return [error.param]
    words = set(re.findall(r"\w+", error.message))
    return [name for name in fields if name in words]


def without(fields: Mapping[str, Any], refused: Collection[str]) -> dict[str, Any]:
    """Leaves out the refused fields, but for the length, which goes under its other name."""
    kept = {name: value for name, value in fields.items() if name not in refused}
    return kept | {_OTHER_NAME[n]: fields[n] for n in refused if n in fields and n in _OTHER_NAME}


def describe(refused: Collection[str]) -> dict[str, str]:
    """What `without` does to each field, as a run records it."""
    return {
        name: f"sent as {_OTHER_NAME[name]}" if name in _OTHER_NAME else "left out"
        for name in sorted(refused)
    }


def chosen_by(field: str, query: Query) -> str | None:
    """The option by which the user asked for a field. None if telecine sends it unasked."""
    if field in ("logprobs", "top_logprobs"):
        return "--choices"
    if field == "chat_template_kwargs":
        return "--template-option" if query.template_options else None
    if field == "seed" or field in _OTHER_NAME:
        return None
    is_changed = getattr(query, field) != QUERY_DEFAULTS[field]
    return f"--{field.replace('_', '-')}" if is_changed else None
