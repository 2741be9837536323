"""Refuses a malformed query before any work is done on it."""

from typing import Any

from telecine_proto import pb
from telecine_server import limits
from telecine_server.engine.base import TokenSampling
from telecine_server.errors import InvalidRequest
from telecine_server.inputs.prompt import THINKING

ROLES = {
    pb.ROLE_UNSPECIFIED: "user",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_SYSTEM: "system",
}
_RANGES = {
    "temperature": (0, 2),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.1, 10),
    "seed": (0, 2**63 - 1),
    "logprobs": (0, limits.MAX_LOGPROBS),
}


def validate(query: pb.Query) -> None:
    if not query.messages:
        raise InvalidRequest("the query has no messages")
    if (parts := sum(len(message.parts) for message in query.messages)) > limits.MAX_PARTS:
        raise InvalidRequest(f"the query has {parts} parts; the limit is {limits.MAX_PARTS}")
    for number, message in enumerate(query.messages, 1):
        if message.role not in ROLES:
            raise InvalidRequest(f"message {number} has the unknown role {message.role}")
        if not message.parts or not all(part.WhichOneof("content") for part in message.parts):
            raise InvalidRequest(f"message {number} is empty, or has an empty part")
    if query.HasField("max_tokens") and not query.max_tokens:
        raise InvalidRequest("max_tokens must be at least 1")
    if len(query.stop) > limits.MAX_STOPS or not all(
        0 < len(stop) <= limits.MAX_STOP_LENGTH for stop in query.stop
    ):
        raise InvalidRequest(
            f"stop takes up to {limits.MAX_STOPS} texts of 1 to {limits.MAX_STOP_LENGTH} characters"
        )
    given = {field.name: value for field, value in query.ListFields()}
    for name, (least, most) in _RANGES.items():
        if name in given and not least <= given[name] <= most:
            raise InvalidRequest(f"{name} must be from {least} to {most}, not {given[name]}")
    if query.choices and query.thinking:
        raise InvalidRequest("thinking cannot go with choices, which are read from the first token")
    if query.choices:
        changed = vars(token_sampling(query)).items() - vars(TokenSampling()).items()
        unused = {name for name, _ in changed} - {"seed"} | given.keys() & {"stop", "logprobs"}
        if unused:
            raise InvalidRequest(f"{min(unused)} cannot go with choices: the likeliest is returned")


def token_sampling(query: pb.Query) -> TokenSampling:
    names = vars(TokenSampling())
    return TokenSampling(**{f.name: value for f, value in query.ListFields() if f.name in names})


def template_options(query: pb.Query) -> dict[str, Any]:
    options: dict[str, Any] = dict(query.template_options.items())
    if THINKING in options:
        raise InvalidRequest(f"set thinking, and not the template option {THINKING}")
    for name, value in options.items():
        if not isinstance(value, str | float | bool):
            raise InvalidRequest(f"the template option {name[:80]!r} is no text, number or boolean")
        if isinstance(value, float) and value.is_integer():
            options[name] = int(value)  # The protocol has one kind of number.
    return options
