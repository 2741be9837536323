"""A model behind an OpenAI-compatible URL. A video goes to it as its frames, decoded here."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from json import dumps
from typing import Any

import openai
from async_lru import alru_cache
from openai.types.chat import ChatCompletionMessageParam

from telecine._transport.replicas import Answerer
from telecine.errors import RequestError, TelecineError
from telecine.evals.backends import adaptation, chat
from telecine.evals.backends.api_keys import OPENAI_HOST, find_key, host_of
from telecine.evals.backends.breaker import CircuitBreaker, FilteredError, current_group
from telecine.evals.backends.faults import ErrorReply, Fault
from telecine.evals.backends.http_api import HttpApi
from telecine.evals.backends.local_frames import LocalFrames
from telecine.evals.backends.remedies import remedy
from telecine.evals.files import abbreviate
from telecine.evals.images import for_endpoint
from telecine.evals.options import Target
from telecine.evals.store import RunFolder, RunStopped
from telecine.evals.thinking import split_thinking
from telecine.types import (
    Answer,
    FramePlan,
    Image,
    MediaReceipt,
    Message,
    Query,
    ServerInfo,
    Source,
    Video,
)

TRIAL_QUESTION = "Reply with the word OK."
_TRIAL_TOKENS = 1024  # Room for a model to finish thinking about it.
_VLLM_LIKE_OWNERS = ("vllm", "sglang")  # The `owned_by` in their lists of models.
_MAX_ERROR_CHARACTERS = 300
_LARGE_BYTES = 2**20  # The limit on a body of an nginx that was left at its defaults.


@asynccontextmanager
async def open_endpoint(url: str, target: Target) -> AsyncIterator["Endpoint"]:
    async with aclosing(Endpoint(url, target)) as endpoint:
        await endpoint.identify()
        yield endpoint


class Endpoint:
    """Answers queries through one OpenAI-compatible URL, in place of a ServerConnection."""

    def __init__(self, url: str, target: Target) -> None:
        key_option = f"--{target.option_prefix}key-env"
        self._host = host_of(url, key_option)
        self._key = find_key(url, target.key_env, key_option)
        self.address = url.rstrip("/").removesuffix("/chat/completions")
        self._target = target
        self._frames = LocalFrames(target.at_once)
        self._slots = asyncio.Semaphore(target.at_once)
        self._api = HttpApi(self.address, self._key, target.requests_per_minute)
        self._breaker = CircuitBreaker()
        self._folder: RunFolder | None = None
        self._refused: set[str] = set()  # The fields that requests go without.
        self._trial = alru_cache(self._ask_trial)

    async def aclose(self) -> None:
        await self._trial.cache_close()
        await self._frames.close()
        await self._api.aclose()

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
                page = await self._api.models()
            except openai.APIStatusError as error:
                # A key may be allowed to ask a model, and not to list them.
                reply = ErrorReply.of(error.response)
                is_bad_key = reply.fault is Fault.KEY and reply.status != 403
                if self._target.model and not is_bad_key:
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

    async def check(self, max_tokens: int) -> None:
        """Raises if the endpoint cannot answer the easiest of questions within `max_tokens`."""
        with suppress(FilteredError):
            await self._ask(Query([Message(TRIAL_QUESTION)], max_tokens=max_tokens, thinking=False))

    def begin(self, folder: RunFolder) -> None:
        """Gets ready for a run's questions. A resumed run goes on with the fields that it had."""
        records = folder.latest.values()
        self._breaker = CircuitBreaker(
            has_old_answers=any(record.answer for record in records),
            old_failures={each.group for each in records if each.error and not each.changed},
        )
        self._folder = folder
        self._refused.update(folder.settings.get("endpoint_refused", ()))

    @contextmanager
    def batch(self) -> Iterator[Answerer]:
        yield self._answer

    async def _answer(self, query: Query) -> Answer:
        started = time.perf_counter()
        for message in query.messages:
            for part in message.parts:
                if isinstance(part, Video):
                    await self._frames.read(part)
        decode_seconds = time.perf_counter() - started
        # A body holds a copy of every frame, so it is built only once it has a slot.
        async with self._breaker.asking(current_group.get()), self._slots:
            answer = await self._ask(query)
            if self._refused and self._folder and not self._breaker.answers:
                self._folder.add_settings(endpoint_refused=adaptation.describe(self._refused))
        stages = {"decode": decode_seconds} | answer.receipt.stage_seconds
        return replace(answer, receipt=replace(answer.receipt, stage_seconds=stages))

    async def _ask(self, query: Query) -> Answer:
        """Returns the answer apart from any thinking, and raises if that left no room for one."""
        prefix = self._target.option_prefix
        if query.choices and self._is_vllm_like:
            trial = await self._trial(False)
            if trial and (trial.thinking or split_thinking(trial.text)[0]):
                advice = remedy(Fault.THINKING, prefix, query)
                raise RunStopped(f"{self._info.model} always thinks first: {advice}")
        answer = await self._complete(query)
        thinking, text = split_thinking(answer.text)
        is_cut_off = answer.finish_reason == "length"
        is_unclear = is_cut_off and text.strip() and not (thinking or answer.thinking)
        if is_unclear and await self._starts_in_thinking(query.thinking):
            thinking, text = text, ""
        # With --thinking, once a question has had room, a harder one is only cut off.
        if is_cut_off and not text.strip() and not (query.thinking and self._breaker.answers):
            problem = f"{self._info.model} spent all {query.max_tokens} tokens on thinking"
            advice = remedy(Fault.THINKING, prefix, query)
            raise RequestError("OUT_OF_RANGE", f"{problem}: {advice}")
        return replace(answer, text=text, thinking=answer.thinking or thinking)

    async def _starts_in_thinking(self, thinking: bool | None) -> bool:
        """Whether the chat template opens the thinking, so that only its end is marked."""
        trial = await self._trial(thinking)
        return trial is not None and "</think>" in trial.text and "<think>" not in trial.text

    async def _ask_trial(self, thinking: bool | None) -> Answer | None:
        query = Query([Message(TRIAL_QUESTION)], max_tokens=_TRIAL_TOKENS, thinking=thinking)
        try:
            return await self._complete(query)
        except RequestError as error:
            if error.ends_run:
                raise
            return None

    async def _complete(self, query: Query) -> Answer:
        started = time.perf_counter()
        messages, media = await self._messages(query)
        with self._api_errors(query):
            reply = await self._post(query, messages)
        stages = {"request": time.perf_counter() - started}
        try:
            answer, model = chat.decode_completion(reply, query.choices, media, stages)
        except ValueError as error:
            problem = f"the endpoint's reply is no chat completion: {self._redact(reply)}"
            raise RequestError("UNKNOWN", problem) from error
        if model and model != self._info.model:
            self._info = replace(self._info, model_revision=model)
        return answer

    async def _post(self, query: Query, messages: list[ChatCompletionMessageParam]) -> object:
        """Sends a request. Until a run has an answer, it is sent again without refused fields."""
        length_field = "max_completion_tokens" if self._host == OPENAI_HOST else "max_tokens"
        options = chat.encode_options(query, length_field, self._is_vllm_like)
        refused = set(self._refused)
        while True:
            # The body is raw, since the library's `extra_body` cannot remove a field.
            fields = adaptation.without(options, refused) | dict(self._target.extra_body)
            fields = {name: value for name, value in fields.items() if value is not None}
            try:
                reply = await self._api.complete(
                    fields | {"model": self._info.model, "messages": messages}
                )
            except openai.APIStatusError as error:
                refusal = ErrorReply.of(error.response)
                named = adaptation.refused_fields(refusal, fields)
                new = {name for name in named if name in options} - refused
                if self._breaker.answers or not named:
                    raise
                self._check_not_chosen(named, query, refusal)
                if not new:
                    raise
                refused |= new
            else:
                self._refused |= refused  # Only now is it known that they were the cause.
                return reply

    def _check_not_chosen(self, fields: Sequence[str], query: Query, refusal: ErrorReply) -> None:
        """Raises if the user asked for a refused field, which is then not telecine's to drop."""
        for name in fields:
            if name in self._target.extra_body:
                advice = f"change {name} in --{self._target.option_prefix}extra-body"
            elif option := adaptation.chosen_by(name, query):
                advice = f"change or leave out {option}"
            else:
                continue
            raise RequestError("INVALID_ARGUMENT", self._describe(refusal, advice))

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
    def _api_errors(self, query: Query | None = None) -> Iterator[None]:
        """Translates the library's errors. Those that would fail every question stop the run."""
        prefix = self._target.option_prefix
        try:
            yield
        except openai.APIStatusError as error:
            reply = ErrorReply.of(error.response)
            advice = remedy(reply.fault, prefix, query)
            if reply.fault is Fault.BUSY and (reply.retry_seconds or 0) >= 1:
                advice = f"it asks for a wait of {reply.retry_seconds:.0f} s"
            message = self._describe(reply, advice)
            if reply.fault in (Fault.KEY, Fault.MODEL, Fault.REDIRECT):
                raise RunStopped(message) from None
            if reply.fault is Fault.FILTERED:
                raise FilteredError(message) from None
            code = "UNAVAILABLE" if reply.fault in (Fault.BUSY, Fault.QUOTA) else "UNKNOWN"
            raise RequestError(code, message) from None
        except openai.APIConnectionError as error:
            cause = self._redact(str(error.__cause__ or "") or error).rstrip(".")
            # A proxy may hang up on a body that is over its limit, before its 413 can be read.
            size = int(error.request.headers.get("content-length", 0))
            if size > _LARGE_BYTES and not self._breaker.answers:
                advice = remedy(Fault.TOO_LARGE, prefix, query)
                cause += f" (at {size / 1e6:.0f} MB, perhaps {advice})"
            raise RequestError("UNAVAILABLE", f"{self.address} is unavailable: {cause}") from None
        except ValueError as error:
            raise RequestError("UNKNOWN", f"the endpoint's reply is not JSON: {error}") from None

    def _describe(self, reply: ErrorReply, advice: str) -> str:
        message = f"{self.address} answered {reply.status}: {self._redact(reply.message)}"
        return f"{message} ({advice})" if advice else message

    def _redact(self, detail: object) -> str:
        """Shortens an error and removes the key from it, since errors are written to the run."""
        text = str(detail).replace(self._key, "[key]") if self._key else str(detail)
        return text[:_MAX_ERROR_CHARACTERS]
