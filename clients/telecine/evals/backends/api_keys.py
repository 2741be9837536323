"""Decides which API key goes to which endpoint."""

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
    """Returns a URL's host. A URL that could hold a secret is refused, and is not quoted."""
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
    """Returns the key in `variable`, or else in the provider's usual variable, if it has one."""
    host = host_of(url, option)
    usual = _USUAL_VARIABLES.get(host) if urlsplit(url).scheme == "https" else None
    name = variable or usual
    if not name:
        return None
    # Errors do not quote `variable`, since the user may have typed the key itself there.
    subject = f"the environment variable that {option} names" if variable else name
    key = os.environ.get(name, "").strip()
    if not key:
        raise TelecineError(f"{subject} is not set")
    if not (key.isascii() and key.isprintable()):
        raise TelecineError(f"{subject} holds characters that no key has")
    return key
