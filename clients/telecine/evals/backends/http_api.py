"""One endpoint's HTTP API: where its key may go, and which requests are tried again."""

import os
from typing import Any

import httpx2
import openai

from telecine._transport.channel import is_this_host
from telecine.evals.backends.api_keys import OPENAI_HOST
from telecine.evals.backends.faults import ErrorReply, Fault
from telecine.evals.backends.rate_limiter import MAX_PAUSE_SECONDS, RateLimiter

_RETRIES = 8
_FEW_RETRIES = 2


class HttpApi:
    """Makes requests through the openai library, and raises that library's errors."""

    def __init__(self, address: str, key: str | None, requests_per_minute: float | None) -> None:
        self._url, self._key = httpx2.URL(address), key
        self._limiter = RateLimiter(requests_per_minute)
        self._completions = 0
        hooks: dict[str, list[Any]] = {
            "request": [self._set_credentials, self._limiter.on_request],
            "response": [self._check_redirect, self._decide_retry],
        }
        # HTTP_PROXY would take what was meant for loopback to another host, in clear.
        is_direct = self._url.scheme == "http" and is_this_host(self._url.host)
        self._client = openai.AsyncOpenAI(
            base_url=address,
            api_key=key or "none",
            max_retries=_RETRIES,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks=hooks, trust_env=not is_direct),
        )

    async def aclose(self) -> None:
        await self._client.close()

    async def models(self) -> object:
        client = self._client.with_options(max_retries=_FEW_RETRIES)
        return await client.get("/models", cast_to=object)

    async def complete(self, body: dict[str, Any]) -> object:
        while True:
            before = self._completions
            try:
                reply = await self._client.post("/chat/completions", body=body, cast_to=object)
            except openai.RateLimitError as error:
                # Under a tight limit, a request can lose every race to others that get through.
                if self._completions == before or not _is_worth_waiting(error.response):
                    raise
            else:
                self._completions += 1
                return reply

    async def _set_credentials(self, request: httpx2.Request) -> None:
        """Keeps what comes from OPENAI_* variables for OpenAI, and the key for the URL given."""
        url = request.url
        if not (url.scheme == "https" and url.host == self._url.host == OPENAI_HOST):
            custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
            for line in "OpenAI-Organization", "OpenAI-Project", "Authorization", *custom:
                request.headers.pop(line.partition(":")[0].strip(), None)
            is_upgrade = _origin(url) == ("https", self._url.host, None) and not self._url.port
            if self._key and (_origin(url) == _origin(self._url) or is_upgrade):
                request.headers["Authorization"] = f"Bearer {self._key}"

    async def _check_redirect(self, response: httpx2.Response) -> None:
        """Makes an error of a redirect that would send the request elsewhere in clear."""
        if response.has_redirect_location:
            url = response.url.join(response.headers["location"])
            if url.scheme != "https" and _origin(url) != _origin(self._url):
                del response.headers["location"]

    async def _decide_retry(self, response: httpx2.Response) -> None:
        """Puts what an error's body says into the headers by which the library retries."""
        if not response.is_error:
            return
        await response.aread()
        error = ErrorReply.of(response)
        if error.retry_seconds is not None:
            response.headers["retry-after"] = str(error.retry_seconds)
        if error.status == 429 and _is_worth_waiting(response):
            self._limiter.pause(1 if error.retry_seconds is None else error.retry_seconds)
        elif error.status == 429 or (error.fault is Fault.OTHER and self._looks_broken(response)):
            response.headers["x-should-retry"] = "false"

    def _looks_broken(self, response: httpx2.Response) -> bool:
        """Whether an error keeps coming from an endpoint that has never answered."""
        retries = int(response.request.headers.get("x-stainless-retry-count", 0))
        return retries >= _FEW_RETRIES and not self._completions


def _is_worth_waiting(response: httpx2.Response) -> bool:
    error = ErrorReply.of(response)
    return error.fault is Fault.BUSY and (error.retry_seconds or 0) <= MAX_PAUSE_SECONDS


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port
