"""Which key goes to which endpoint."""

import os
from urllib.parse import urlsplit

from telecine.errors import TelecineError

OPENAI_HOST = "api.openai.com"
# A provider's usual variable is sent to that provider alone.
_USUAL_VARIABLES = {
    OPENAI_HOST: "OPENAI_API_KEY",
    "generativelanguage.googleapis.com": "GEMINI_API_KEY",
}


def host_of(url: str, option: str) -> str:
    """Refuses a URL that could carry a secret, without repeating it."""
    try:
        parts = urlsplit(url)
        if parts.port == 0 or not parts.hostname:
            raise ValueError
    except ValueError:
        raise TelecineError("an endpoint's URL reads as http://HOST:PORT/v1") from None
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise TelecineError(
            "an endpoint's URL cannot hold a password or a query: "
            f"put the key in an environment variable, and name that with {option}"
        )
    return parts.hostname


def find_key(url: str, variable: str | None, option: str) -> str | None:
    host = host_of(url, option)
    usual = _USUAL_VARIABLES.get(host) if urlsplit(url).scheme == "https" else None
    if not (name := variable or usual):
        return None
    # A name that was given is not repeated, since it may be the key itself.
    called = f"the environment variable that {option} names" if variable else name
    if not (key := os.environ.get(name, "").strip()):
        raise TelecineError(f"{called} is not set")
    if not (key.isascii() and key.isprintable()):
        raise TelecineError(f"{called} holds characters that no key has")
    return key
