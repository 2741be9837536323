"""What a user can do about an endpoint's fault. `prefix` is that of its options, as in Target."""

from telecine.evals.backends.faults import Fault
from telecine.types import Query, Video


def remedy(fault: Fault, prefix: str, query: Query | None) -> str:
    """Returns "" if there is nothing to suggest."""
    match fault:
        case Fault.KEY:
            return f"--{prefix}key-env names the environment variable that holds the key"
        case Fault.MODEL:
            return f"check --{prefix}model, and any /v1 in the URL"
        case Fault.REDIRECT:
            return "a redirect to another http:// address is not followed: give that URL yourself"
        case Fault.QUOTA:
            return "the key's quota is used up"
        case Fault.FILTERED:
            return "its content filter withheld the answer"
        case Fault.TOO_LARGE if query:
            return f"the request is too large: {_smaller(query, prefix)}"
        case Fault.THINKING if query:
            return _room_to_think(query, prefix)
    return ""


def _smaller(query: Query, prefix: str) -> str:
    if any(isinstance(part, Video) for message in query.messages for part in message.parts):
        length = ", or lower --max-tokens" if query.thinking else ""
        return f"send fewer frames by --frames or --fps, or smaller ones by --max-pixels{length}"
    if prefix == "captioner-":
        return "name another model with --captioner"
    return f"shorten the prompt, or lower --{prefix}max-tokens"


def _room_to_think(query: Query, prefix: str) -> str:
    if prefix == "captioner-":
        return "name another model with --captioner"
    if query.choices:
        return "leave out --choices, and run it with --thinking"
    if prefix or query.thinking:
        return f"raise --{prefix}max-tokens"
    return "run it with --thinking, or raise --max-tokens"
