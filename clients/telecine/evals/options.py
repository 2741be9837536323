"""The options that every benchmark has: which model answers, and how the run treats it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from telecine.errors import TelecineError
from telecine.options import Flag, Flags
from telecine.types import DEFAULT_SERVER


def is_url(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def _json_object(flag: str, text: str) -> dict[str, Any]:
    body = None
    with suppress(ValueError):
        body = json.loads(text or "{}")
    if not isinstance(body, dict):
        raise TelecineError(f'{flag} takes a JSON object, such as {{"seed": 1}}')
    return body


@dataclass(frozen=True, kw_only=True)
class EndpointOptions:
    """How to call an OpenAI-compatible URL."""

    model: Annotated[str | None, Flag("For a URL that serves several.", metavar="NAME")] = None
    key_env: Annotated[str | None, Flag("Holds the URL's key.", metavar="VARIABLE")] = None
    requests_per_minute: Annotated[
        float | None, Flag("The URL's rate limit.", min=0.1, metavar="N")
    ] = None
    extra_body: Annotated[
        Mapping[str, Any],
        Flag(
            "More fields for the URL's requests.", metavar="JSON", parse=_json_object, given_as=str
        ),
    ] = field(default_factory=dict)


@dataclass(frozen=True)
class Target(EndpointOptions):
    """One model to connect to, at one or more addresses."""

    addresses: Sequence[str]
    at_once: int = 8
    option_prefix: str = ""  # Such as "judge-", so that a message can name --judge-model.
    reconnect_seconds: float = 0


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model that answers a benchmark's questions."""

    servers: Annotated[
        Sequence[str],
        Flag(
            "HOST:PORT, or an OpenAI-compatible URL. Repeatable.",
            name="server",
            metavar="ADDRESS",
            show_default=DEFAULT_SERVER,
        ),
    ] = (DEFAULT_SERVER,)
    endpoint: Annotated[EndpointOptions, Flags()] = field(default_factory=EndpointOptions)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a run uses its servers. No field changes an answer, so a resumed run may differ."""

    # A large model takes minutes to load again.
    reconnect_seconds: Annotated[
        float, Flag("How long to wait for a server that goes away.", min=0)
    ] = 600

    def in_flight(self, addresses: Sequence[str]) -> int:
        """How many videos or images each of these servers works on at once."""
        return 8

    def target(
        self, addresses: Sequence[str], endpoint: EndpointOptions, option_prefix: str = ""
    ) -> Target:
        at_once = self.in_flight(addresses)
        return Target(addresses, at_once, option_prefix, self.reconnect_seconds, **vars(endpoint))
