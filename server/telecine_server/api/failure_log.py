"""The log's one line for each failed request. It holds none of the request's text."""

import logging
import re
import secrets
import traceback
from pathlib import Path

from telecine_server.errors import UserFacingError

log = logging.getLogger(__name__)

_MAX_CAUSE_LENGTH = 400
_MAX_FRAMES = 6
# An error that repeats a request's text puts it in quotes, as repr does.
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.?|(?!\1)[^\\])*+(?:\1|\Z)""", re.DOTALL)


def log_failure(method: str, status: str, error: Exception) -> str:
    """Returns the id that the client's error must carry."""
    request_id = secrets.token_hex(6)
    cause = _without_quotes(error) if isinstance(error, UserFacingError) else _origin(error)
    level = logging.ERROR if status == "INTERNAL" else logging.WARNING
    log.log(level, "request %s: %s failed with %s: %s", request_id, method, status, cause)
    log.debug("request %s in full:", request_id, exc_info=error)
    return request_id


def _without_quotes(error: Exception) -> str:
    """Also escapes control codes, so that a file's name cannot start another line."""
    text = _QUOTED.sub("'...'", str(error)[:_MAX_CAUSE_LENGTH])
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _origin(error: BaseException) -> str:
    """Names an unexpected error and where it arose. Its own message could hold a prompt."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    kind = type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        kind += f" ({error.strerror})"
    frames = reversed(traceback.extract_tb(error.__traceback__)[-_MAX_FRAMES:])
    places = ("/".join(Path(each.filename).parts[-2:]) + f":{each.lineno}" for each in frames)
    return f"{kind} at {' from '.join(places)}; --log-level debug shows its message"
