"""Reads an endpoint's error, and tells what kind of fault it is."""

import re
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

import httpx2


class Fault(Enum):
    KEY = auto()
    MODEL = auto()
    REDIRECT = auto()
    QUOTA = auto()  # Used up for the day, or for good.
    BUSY = auto()
    TOO_LARGE = auto()
    THINKING = auto()  # It used up the answer's length.
    FILTERED = auto()
    OTHER = auto()


_BY_STATUS = {
    401: Fault.KEY,
    402: Fault.QUOTA,
    403: Fault.KEY,
    404: Fault.MODEL,
    413: Fault.TOO_LARGE,
    429: Fault.BUSY,
    502: Fault.BUSY,
    503: Fault.BUSY,
}
# Providers share few codes, and give unlike faults one status. The first row that matches wins.
_BY_WORDS = [
    # Azure, OpenAI and Alibaba answer 400, and OpenRouter 403.
    (Fault.FILTERED, (400, 403), r"content_(filter|policy)|prohibited_content|was flagged"),
    (Fault.FILTERED, (400,), r"content management policy|data_inspection_failed"),
    (Fault.KEY, (400,), r"api_key_invalid|(invalid|incorrect|valid) api key|api key (not v|exp)"),
    (Fault.MODEL, (400,), r"model_not_found|(invalid|unknown|not a valid) model|model not exist"),
    (Fault.QUOTA, (400, 429), r"insufficient_quota|credit balance|PerDayPer"),
    (Fault.THINKING, (400,), r"model output limit was reached"),
    # No wait helps a request that is larger than a whole minute's tokens.
    (Fault.TOO_LARGE, (429,), r"request too large"),
    (Fault.TOO_LARGE, (400, 422), r"too ?(large|long|many images)|at most \d+ image"),
    (Fault.TOO_LARGE, (400, 422), r"(context|model).(length|window|size)|exceeds .{0,20}(lim|max)"),
]


@dataclass(frozen=True)
class ErrorReply:
    """An endpoint's reply with a status other than success."""

    status: int
    fault: Fault
    message: str
    param: str  # The request's field that is at fault, if the reply has a place for it.
    retry_seconds: float | None

    @classmethod
    def of(cls, response: httpx2.Response) -> Self:
        """The response's body must have been read."""
        error = _error_object(response)
        return cls(
            response.status_code,
            _fault(response),
            str(error.get("message") or response.text),
            str(error.get("param") or ""),
            _retry_seconds(response, error),
        )


def _error_object(response: httpx2.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        return {}
    match body:
        case {"error": dict(error)} | [{"error": dict(error)}]:  # Gemini puts it in a list.
            return error
        case dict():
            return body
    return {}


def _fault(response: httpx2.Response) -> Fault:
    if response.is_redirect:
        return Fault.REDIRECT
    for fault, statuses, words in _BY_WORDS:
        if response.status_code in statuses and re.search(words, response.text, re.IGNORECASE):
            return fault
    return _BY_STATUS.get(response.status_code, Fault.OTHER)


def _retry_seconds(response: httpx2.Response, error: dict[str, Any]) -> float | None:
    """The wait in the Retry-After header, or else in a google.rpc.RetryInfo, such as "58s"."""
    stated = [response.headers.get("retry-after", "")]
    if isinstance(details := error.get("details"), list):
        stated += [str(each.get("retryDelay")) for each in details if isinstance(each, dict)]
    for text in stated:
        with suppress(ValueError):
            if (seconds := float(text.removesuffix("s"))) >= 0:
                return seconds
    return None
