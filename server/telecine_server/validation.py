"""Refuses a malformed query before any work is done on it."""

from telecine_proto import pb
from telecine_server import limits
from telecine_server.errors import InvalidRequest

ROLES = {
    pb.ROLE_UNSPECIFIED: "user",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_SYSTEM: "system",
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
    if not 0 <= query.temperature <= limits.MAX_TEMPERATURE:
        raise InvalidRequest(
            f"temperature must be from 0 to {limits.MAX_TEMPERATURE:g}, not {query.temperature:g}"
        )
    if query.choices and query.temperature:
        raise InvalidRequest("temperature must be 0 with choices: the likeliest is returned")
    if query.seed < 0:
        raise InvalidRequest(f"seed must not be negative, as {query.seed} is")
