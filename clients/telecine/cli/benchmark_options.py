"""The options that every benchmark has: which model answers, and how."""

import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from telecine.cli.common import named_values
from telecine.errors import TelecineError
from telecine.types import DEFAULT_SERVER

if TYPE_CHECKING:
    from telecine.evals.backends.model import Target
    from telecine.evals.generation import Generation

_THINKING_TOKENS = 8192
RECONNECT_SECONDS = 600  # A large model takes minutes to load again.

Out = Annotated[Path, Option(metavar="RUN", help="The run's folder.")]
Servers = Annotated[
    list[str] | None,
    Option(
        metavar="ADDRESS",
        help="HOST:PORT, or an OpenAI-compatible URL. Repeatable.",
        show_default=DEFAULT_SERVER,
    ),
]
Model = Annotated[str | None, Option(metavar="NAME", help="For a URL that serves several.")]
KeyEnv = Annotated[str | None, Option(metavar="VARIABLE", help="Holds the URL's key.")]
RequestsPerMinute = Annotated[float | None, Option(min=0.1, metavar="N", help="For the URL.")]
ExtraBody = Annotated[
    str | None, Option(metavar="JSON", help="More fields for the URL's requests.")
]
Reconnect = Annotated[float, Option(min=0, help="How long to wait for a server that goes away.")]

MaxTokens = Annotated[int | None, Option(min=1, show_default="the benchmark's")]
Temperature = Annotated[float, Option(min=0, max=2)]
TopK = Annotated[int, Option(min=0)]
Share = Annotated[float, Option(min=0, max=1)]
PresencePenalty = Annotated[float, Option(min=-2, max=2)]
RepetitionPenalty = Annotated[float, Option(min=0.1, max=10)]
Seed = Annotated[int, Option(help="For every random choice.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="Ends an answer. Repeatable.")]
Thinking = Annotated[
    bool, Option("--thinking", help=f"Think first, in up to {_THINKING_TOKENS} tokens by default.")
]
TemplateOptions = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="For the chat template. Repeatable.")
]


def target(context: typer.Context, addresses: list[str], at_once: int, role: str = "") -> "Target":
    """From the command's options, which for a role are named as in --judge-model."""
    from telecine.evals.backends.model import Target

    prefix = f"{role}-" if role else ""

    def given(name: str) -> Any:
        return context.params.get(f"{prefix}{name}".replace("-", "_"))

    body = None
    with suppress(ValueError):
        body = json.loads(given("extra-body") or "{}")
    if not isinstance(body, dict):
        raise TelecineError(f'--{prefix}extra-body takes a JSON object, such as {{"seed": 1}}')
    limit = given("requests-per-minute")
    patience = context.params.get("reconnect_seconds", RECONNECT_SECONDS)
    return Target(
        addresses, at_once, given("model"), given("key-env"), limit, body, prefix, patience
    )


def generation(context: typer.Context, max_tokens: int) -> "Generation":
    """From the command's options of the same names."""
    from telecine.evals.generation import Generation

    given = {f.name: context.params[f.name] for f in fields(Generation) if f.name in context.params}
    given["max_tokens"] = given["max_tokens"] or (
        _THINKING_TOKENS if given["thinking"] else max_tokens
    )
    given["stop"] = list(given["stop"] or ())
    options = named_values("--template-option", context.params["template_option"])
    return Generation(**given, template_options=options)
