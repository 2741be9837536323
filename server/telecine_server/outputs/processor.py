"""Runs a prepared request on the engine, and makes a result of its tokens."""

import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from tokenizers import Tokenizer

from telecine_server import metrics
from telecine_server.core import Delta, Receipt, Result, TokenLogprob
from telecine_server.engine.base import Engine, EngineRequest, Step
from telecine_server.errors import UserFacingError
from telecine_server.outputs.choices import NOT_NUMBERS, Choices
from telecine_server.outputs.detokenizer import IncrementalDetokenizer
from telecine_server.timing import Stopwatch

OnDelta = Callable[[Delta], None] | None


class OutputProcessor:
    """Gets one request's answer, as text or as a choice, and counts the engine's work for it."""

    def __init__(
        self, engine: Engine, request: EngineRequest, tokenizer: Tokenizer, stopwatch: Stopwatch
    ) -> None:
        room = engine.max_model_len - len(request.token_ids)
        self._request = replace(request, max_tokens=min(request.max_tokens, room))
        self._engine, self._tokenizer, self._stopwatch = engine, tokenizer, stopwatch
        self._receipt = Receipt(prompt_tokens=len(request.token_ids))

    async def generate(self, stops: Sequence[str], on_delta: OnDelta) -> Result:
        detokenizer = IncrementalDetokenizer(self._tokenizer, self._request.token_ids, stops)
        pieces: list[str] = []
        logprobs: list[TokenLogprob] = []

        def emit(piece: str) -> None:
            if piece:
                pieces.append(piece)
                if on_delta:
                    on_delta(Delta(piece))

        async with aclosing(self._steps(self._request)) as steps:
            async for step in steps:
                if self._request.logprobs is not None:
                    logprobs.append(self._token_logprob(step, self._request.logprobs))
                emit(detokenizer.add(step.token_id))
                if detokenizer.stopped:
                    break
        emit(detokenizer.pending)
        return Result(
            "".join(pieces),
            "stop" if step.stopped or detokenizer.stopped else "length",
            self._receipt,
            logprobs=logprobs,
            thinking=detokenizer.thinking,
        )

    async def choose(self, choices: Choices, on_delta: OnDelta) -> Result:
        request = self._request
        first = await self._score(
            replace(request, scored_tokens=choices.first_tokens, only_scored=True)
        )
        after_space = {}
        if choices.tokens_after_space:
            spaced = [*request.token_ids, choices.space]
            after_space = await self._score(
                replace(request, token_ids=spaced, scored_tokens=choices.tokens_after_space)
            )
        probabilities = choices.probabilities(first, after_space)
        text = max(probabilities, key=lambda choice: probabilities[choice])
        if on_delta:
            on_delta(Delta(text))
        return Result(text, "stop", self._receipt, choice_probabilities=probabilities)

    def _token_logprob(self, step: Step, count: int) -> TokenLogprob:
        def scored(token: int, likeliest: Sequence[TokenLogprob] = ()) -> TokenLogprob:
            text = self._tokenizer.decode([token], skip_special_tokens=False)
            return TokenLogprob(token, text, step.logprobs[token], likeliest)

        ranked = sorted(step.logprobs, key=lambda token: (-step.logprobs[token], token))
        return scored(step.token_id, [scored(token) for token in ranked[:count]])

    async def _score(self, request: EngineRequest) -> dict[int, float]:
        async with aclosing(self._steps(request)) as steps:
            return [step async for step in steps][-1].logprobs

    async def _steps(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        """Yields the engine's steps, after counting each in the receipt and the metrics."""
        receipt, since = self._receipt, time.perf_counter()
        async with aclosing(self._engine.generate(request)) as steps:
            async for step in steps:
                now, is_first = time.perf_counter(), not receipt.generated_tokens
                self._stopwatch.add("prefill" if is_first else "generate", now - since)
                since = now
                if is_first:
                    self._count_prefill(step)
                if math.isnan(step.logprobs.get(step.token_id, 0)):
                    raise UserFacingError(NOT_NUMBERS)
                receipt.generated_tokens += 1
                metrics.TOKENS.labels("generated").inc()
                metrics.SAMPLED_TOKENS.labels(step.sampler).inc()
                yield step

    def _count_prefill(self, step: Step) -> None:
        receipt = self._receipt
        receipt.sampler = step.sampler
        cached = int(min(step.cached_prompt_tokens, self._request.cached_before))
        receipt.cached_prompt_tokens = cached
        metrics.FIRST_TOKEN.observe(self._stopwatch.elapsed)
        metrics.TOKENS.labels("prompt").inc(receipt.prompt_tokens)
        metrics.TOKENS.labels("cached_prompt").inc(cached)
