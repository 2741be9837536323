"""A model behind an OpenAI-compatible URL. A video goes to it as its frames, decoded here."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from json import dumps
from typing import Any

import httpx2
import openai
from openai.types.chat import ChatCompletionMessageParam

from telecine._transport.replicas import Answerer
from telecine.errors import RequestError, TelecineError
from telecine.evals.backends import chat
from telecine.evals.backends.api_keys import OPENAI_HOST, find_key, host_of
from telecine.evals.backends.local_frames import LocalFrames
from telecine.evals.backends.rate_limiter import RateLimiter
from telecine.evals.files import abbreviate
from telecine.evals.images import for_endpoint
from telecine.evals.options import Target
from telecine.evals.store import RunStopped
from telecine.types import Answer, FramePlan, Image, MediaReceipt, Query, ServerInfo, Source, Video

_RETRIES = 8
_VLLM_LIKE_OWNERS = ("vllm", "sglang")  # The `owned_by` in their lists of models.
_MAX_ERROR_CHARACTERS = 300


@asynccontextmanager
async def open_endpoint(url: str, target: Target) -> AsyncIterator["Endpoint"]:
    async with aclosing(Endpoint(url, target)) as endpoint:
        await endpoint.identify()
        yield endpoint


class Endpoint:
    """Answers queries through one OpenAI-compatible URL, in place of a ServerConnection."""

    def __init__(self, url: str, target: Target) -> None:
        self._key_option = f"--{target.option_prefix}key-env"
        self._host = host_of(url, self._key_option)
        self._key = find_key(url, target.key_env, self._key_option)
        self.address = url.rstrip("/").removesuffix("/chat/completions")
        self._target = target
        self._frames = LocalFrames(target.at_once)
        self._slots = asyncio.Semaphore(target.at_once)
        limiter = RateLimiter(target.requests_per_minute)
        hooks: dict[str, list[Any]] = {
            "request": [self._drop_openai_headers, limiter.on_request],
            "response": [limiter.on_response],
        }
        self._api = openai.AsyncOpenAI(
            base_url=self.address,
            api_key=self._key or "none",
            max_retries=_RETRIES,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks=hooks),
        )

    async def _drop_openai_headers(self, request: httpx2.Request) -> None:
        """Removes the headers that come from OPENAI_* variables, unless the host is OpenAI."""
        if self._host != OPENAI_HOST:
            custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
            for line in "OpenAI-Organization", "OpenAI-Project", "Authorization", *custom:
                request.headers.pop(line.partition(":")[0].strip(), None)
            if self._key and request.url.host == self._api.base_url.host:
                request.headers["Authorization"] = f"Bearer {self._key}"

    async def aclose(self) -> None:
        await self._frames.close()
        await self._api.close()

    async def identify(self) -> None:
        """Picks the model, and describes it from the endpoint's list of models."""
        listed = await self._list_models()
        name = self._target.model
        if not name:
            if len(listed) != 1:
                offer = f"serves {abbreviate(list(listed))}" if listed else "lists no models"
                option = f"--{self._target.option_prefix}model"
                raise TelecineError(f"{self.address} {offer}: name one with {option}")
            [name] = listed
        entry = listed.get(name, {})
        self._is_vllm_like = entry.get("owned_by") in _VLLM_LIKE_OWNERS
        options = {"host": self._host, "model": name}
        if root := entry.get("root"):  # What vLLM loaded, whatever name it serves it by.
            options["weights"] = str(root)
        if not self._is_vllm_like:
            options["thinking"] = "left to the endpoint"
        if self._target.extra_body:
            options["extra_body"] = dumps(self._target.extra_body, sort_keys=True)
        self._info = ServerInfo(
            version="",
            model=name,
            model_digest="",
            engine=f"{entry['owned_by']} endpoint" if self._is_vllm_like else "an endpoint",
            device="",
            dtype="",
            vision_dtype="",
            max_model_len=0,
            decoders=[],
            options=options,
        )

    async def _list_models(self) -> dict[str, dict[str, Any]]:
        with self._api_errors():
            try:
                page = await self._api.with_options(max_retries=2).get("/models", cast_to=object)
            except openai.APIStatusError as error:
                # A key may be allowed to ask a model, and not to list them.
                if self._target.model and error.status_code != 401:
                    return {}
                raise
        entries = page.get("data") if isinstance(page, dict) else page
        if not isinstance(entries, list):
            return {}
        return {
            str(each["id"]): each for each in entries if isinstance(each, dict) and "id" in each
        }

    async def info(self) -> ServerInfo:
        return self._info

    async def locate(self, media_ids: Sequence[str]) -> set[str]:
        return set()  # An endpoint keeps no files.

    async def plan(self, video: Video) -> FramePlan:
        return (await self._frames.read(video)).plan

    async def preview(
        self, source: Source, frame_indices: Sequence[int], max_side: int
    ) -> list[bytes]:
        return await self._frames.preview(source, frame_indices, max_side)

    @contextmanager
    def batch(self) -> Iterator[Answerer]:
        yield self._answer

    async def _answer(self, query: Query) -> Answer:
        started = time.perf_counter()
        for message in query.messages:
            for part in message.parts:
                if isinstance(part, Video):
                    await self._frames.read(part)
        stages = {"decode": time.perf_counter() - started}
        # A body holds a copy of every frame, so it is built only once it has a slot.
        async with self._slots:
            sent = time.perf_counter()
            messages, media = await self._messages(query)
            body = self._body(query, messages)
            with self._api_errors():
                reply = await self._api.post("/chat/completions", body=body, cast_to=object)
        stages["request"] = time.perf_counter() - sent
        try:
            answer, model = chat.decode_completion(reply, query.choices, media, stages)
        except ValueError as error:
            problem = f"the endpoint's reply is no chat completion: {self._redact(reply)}"
            raise RequestError("UNKNOWN", problem) from error
        if model and model != self._info.model:
            self._info = replace(self._info, model_revision=model)
        return answer

    def _body(self, query: Query, messages: list[ChatCompletionMessageParam]) -> dict[str, Any]:
        """Builds a raw body, since the library's `extra_body` cannot remove a field."""
        length_field = "max_completion_tokens" if self._host == OPENAI_HOST else "max_tokens"
        fields = chat.encode_options(query, length_field, self._is_vllm_like)
        fields |= {**self._target.extra_body, "model": self._info.model, "messages": messages}
        return {name: value for name, value in fields.items() if value is not None}

    async def _messages(
        self, query: Query
    ) -> tuple[list[ChatCompletionMessageParam], list[MediaReceipt]]:
        """Returns the query's messages with each video as its frames, and the videos' receipts."""
        messages, media = [], []
        for message in query.messages:
            parts: list[str | bytes] = []
            for part in message.parts:
                if isinstance(part, Video):
                    plan, images = await self._frames.read(part)
                    parts += images
                    media.append(MediaReceipt("", plan, 0, "", "pyav"))
                elif isinstance(part, Image):
                    parts.append(await asyncio.to_thread(for_endpoint, part.source))
                else:
                    parts.append(part)
            messages.append(chat.encode_message(message.role, parts))
        return messages, media

    @contextmanager
    def _api_errors(self) -> Iterator[None]:
        """Translates the library's errors. Those that would fail every question stop the run."""
        try:
            yield
        except openai.APIStatusError as error:
            body, status = error.body, error.status_code
            detail = body.get("message", body) if isinstance(body, dict) else body
            message = f"{self.address} answered {status}: {self._redact(detail)}"
            if status in (401, 403):
                hint = f"{self._key_option} names the environment variable that holds the key"
                raise RunStopped(f"{message} ({hint})") from None
            if status == 404:
                raise RunStopped(f"{message} (check the model, and any /v1 in the URL)") from None
            code = "UNAVAILABLE" if status in (429, 502, 503) else "UNKNOWN"
            raise RequestError(code, message) from None
        except openai.APIConnectionError as error:
            cause = self._redact(str(error.__cause__ or "") or error)
            raise RequestError("UNAVAILABLE", f"{self.address} is unavailable: {cause}") from None
        except ValueError as error:
            raise RequestError("UNKNOWN", f"the endpoint's reply is not JSON: {error}") from None

    def _redact(self, detail: object) -> str:
        """Shortens an error and removes the key from it, since errors are written to the run."""
        text = str(detail).replace(self._key, "[key]") if self._key else str(detail)
        return text[:_MAX_ERROR_CHARACTERS]
