"""A model behind an OpenAI-compatible URL. A video goes to it as its frames, decoded here."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from json import dumps
from typing import Any

import openai
from pydantic import ValidationError

from telecine._transport.replicas import Answerer
from telecine.errors import RequestError, TelecineError
from telecine.evals.backends import chat
from telecine.evals.backends.credentials import OPENAI_HOST, find_key, host_of
from telecine.evals.backends.local_frames import LocalFrames
from telecine.evals.backends.model import Target
from telecine.evals.backends.pacing import Pacing
from telecine.evals.files import abbreviate
from telecine.evals.images import data_url, for_endpoint
from telecine.evals.store import RunStopped
from telecine.types import Answer, FramePlan, Image, MediaReceipt, Query, ServerInfo, Source, Video

_RETRIES = 8
_TEMPLATE_SERVERS = ("vllm", "sglang")  # As each calls itself in its list of models.
_MESSAGE_CHARACTERS = 300


@asynccontextmanager
async def open_endpoint(url: str, target: Target) -> AsyncIterator["Endpoint"]:
    async with aclosing(Endpoint(url, target)) as endpoint:
        await endpoint.identify()
        yield endpoint


class Endpoint:
    def __init__(self, url: str, target: Target) -> None:
        self._key_option = f"--{target.option_prefix}key-env"
        self._host = host_of(url, self._key_option)
        self._key = find_key(url, target.key_env, self._key_option)
        self.address, self._target = url.rstrip("/").removesuffix("/chat/completions"), target
        self._frames = LocalFrames(target.at_once)
        self._turns = asyncio.Semaphore(target.at_once)
        pacing = Pacing(target.requests_per_minute)
        hooks: dict[str, list[Any]] = {
            "request": [self._drop_openai_headers, pacing.before],
            "response": [pacing.after],
        }
        self._api = openai.AsyncOpenAI(
            base_url=self.address,
            api_key=self._key or "none",
            max_retries=_RETRIES,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks=hooks),
        )

    async def _drop_openai_headers(self, request: Any) -> None:
        """The library takes these from the environment, where they are meant for OpenAI."""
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
        listed, option = await self._list_models(), f"--{self._target.option_prefix}model"
        if not (name := self._target.model):
            if len(listed) != 1:
                offer = f"serves {abbreviate(list(listed))}" if listed else "lists no models"
                raise TelecineError(f"{self.address} {offer}: name one with {option}")
            [name] = listed
        entry = listed.get(name, {})
        self._takes_template = entry.get("owned_by") in _TEMPLATE_SERVERS
        options = {"host": self._host, "model": name}
        if root := entry.get("root"):  # What vLLM loaded, whatever name it serves it by.
            options["weights"] = str(root)
        if not self._takes_template:
            options["thinking"] = "left to the endpoint"
        if self._target.extra_body:
            options["extra_body"] = dumps(self._target.extra_body, sort_keys=True)
        engine = f"{entry['owned_by'] if self._takes_template else 'an'} endpoint"
        self._info = ServerInfo("", name, "", engine, "", "", "", 0, [], options=options)

    async def _list_models(self) -> dict[str, dict[str, Any]]:
        with self._calling():
            try:
                page = await self._api.with_options(max_retries=2).get("/models", cast_to=object)
            except openai.APIStatusError as error:
                # A key may be allowed to ask a model, and not to list them.
                if self._target.model and error.status_code != 401:
                    return {}
                raise
        entries = page.get("data") if isinstance(page, dict) else page
        entries = entries if isinstance(entries, list) else []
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
        for part in (part for message in query.messages for part in message.parts):
            if isinstance(part, Video):
                await self._frames.read(part)
        stages = {"decode": time.perf_counter() - started}
        # A body holds a copy of every frame, so it is made only once its turn has come.
        async with self._turns:
            sent = time.perf_counter()
            messages, media = await self._messages(query)
            body = self._body(query, messages)
            with self._calling():
                reply = await self._api.post("/chat/completions", body=body, cast_to=object)
        stages["request"] = time.perf_counter() - sent
        try:
            completion = chat.Completion.model_validate(reply)
        except ValidationError as error:
            message = f"the endpoint's reply is no chat completion: {self._shown(reply)}"
            raise RequestError("UNKNOWN", message) from error
        if completion.model and completion.model != self._info.model:
            self._info = replace(self._info, model_revision=completion.model)
        return chat.to_answer(completion, query.choices, media, stages)

    def _body(self, query: Query, messages: list[dict[str, Any]]) -> dict[str, Any]:
        length_field = "max_completion_tokens" if self._host == OPENAI_HOST else "max_tokens"
        fields = chat.request_fields(query, length_field, self._takes_template)
        fields |= {**self._target.extra_body, "model": self._info.model, "messages": messages}
        return {name: value for name, value in fields.items() if value is not None}

    async def _messages(self, query: Query) -> tuple[list[dict[str, Any]], list[MediaReceipt]]:
        messages, media = [], []
        for message in query.messages:
            content: list[dict[str, Any]] = []
            for part in message.parts:
                if isinstance(part, Video):
                    plan, pictures = await self._frames.read(part)
                    media.append(MediaReceipt("", plan, 0, "", "pyav"))
                elif isinstance(part, Image):
                    pictures = [await asyncio.to_thread(for_endpoint, part.source)]
                else:
                    content.append({"type": "text", "text": part})
                    continue
                content += [
                    {"type": "image_url", "image_url": {"url": data_url(each)}} for each in pictures
                ]
            # A text-only model's template may take nothing but a string.
            is_text = len(content) == 1 and content[0]["type"] == "text"
            messages.append(
                {"role": message.role, "content": content[0]["text"] if is_text else content}
            )
        return messages, media

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Stops the run where every question would fail alike."""
        try:
            yield
        except openai.APIStatusError as error:
            body, status = error.body, error.status_code
            detail = body.get("message", body) if isinstance(body, dict) else body
            message = f"{self.address} answered {status}: {self._shown(detail)}"
            if status in (401, 403):
                hint = f"{self._key_option} names the environment variable that holds the key"
                raise RunStopped(f"{message} ({hint})") from None
            if status == 404:
                raise RunStopped(f"{message} (check the model, and any /v1 in the URL)") from None
            stops = status in (429, 502, 503)
            raise RequestError("UNAVAILABLE" if stops else "UNKNOWN", message) from None
        except openai.APIConnectionError as error:
            cause = self._shown(str(error.__cause__ or "") or error)
            raise RequestError("UNAVAILABLE", f"{self.address} is unavailable: {cause}") from None
        except ValueError as error:
            raise RequestError("UNKNOWN", f"the endpoint's reply is not JSON: {error}") from None

    def _shown(self, detail: object) -> str:
        """An error may quote the key, and errors are written to the run."""
        text = str(detail).replace(self._key, "[key]") if self._key else str(detail)
        return text[:_MESSAGE_CHARACTERS]
