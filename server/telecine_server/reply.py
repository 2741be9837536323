"""Has the engine answer a prepared prompt, in text or by a choice, and accounts for its work."""

import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from tokenizers import Tokenizer

from telecine_proto import pb
from telecine_server import metrics
from telecine_server.answer_text import AnswerText
from telecine_server.choices import NOT_NUMBERS, Choices
from telecine_server.engine.base import Engine, EngineRequest, Step
from telecine_server.errors import UserFacingError
from telecine_server.timing import Stopwatch


class Reply:
    """Run `write` or `choose` to its end, and `answer` is complete but for the media receipts."""

    def __init__(
        self, engine: Engine, request: EngineRequest, tokenizer: Tokenizer, stopwatch: Stopwatch
    ) -> None:
        self._engine, self._request = engine, request
        self._tokenizer, self._stopwatch = tokenizer, stopwatch
        self.answer = pb.Answer(receipt=pb.Receipt(prompt_tokens=len(request.token_ids)))

    async def write(self, stops: Sequence[str]) -> AsyncGenerator[str, None]:
        text, pieces = AnswerText(self._tokenizer, self._request.token_ids, stops), []
        async with aclosing(self._steps(self._request)) as steps:
            async for step in steps:
                if self._request.logprobs is not None:
                    self._note_logprobs(step, self._request.logprobs)
                if piece := text.add(step.token_id):
                    pieces.append(piece)
                    yield piece
                if text.stopped:
                    break
        if text.held:
            yield text.held
        self.answer.text, self.answer.thinking = "".join(pieces) + text.held, text.thinking
        self.answer.finish_reason = (
            pb.FINISH_REASON_STOP if step.stopped or text.stopped else pb.FINISH_REASON_LENGTH
        )

    def _note_logprobs(self, step: Step, count: int) -> None:
        def scored(token: int) -> pb.TokenLogprob:
            text = self._tokenizer.decode([token], skip_special_tokens=False)
            return pb.TokenLogprob(token_id=token, text=text, logprob=step.logprobs[token])

        likeliest = sorted(step.logprobs, key=lambda token: (-step.logprobs[token], token))
        self.answer.logprobs.append(scored(step.token_id))
        self.answer.logprobs[-1].likeliest.extend(map(scored, likeliest[:count]))

    async def choose(self, choices: Choices) -> AsyncGenerator[str, None]:
        request = self._request
        first = await self._scores(
            replace(request, scored_tokens=choices.first_tokens, only_scored=True)
        )
        after_space = {}
        if choices.tokens_after_space:
            spaced = [*request.token_ids, choices.space]
            after_space = await self._scores(
                replace(request, token_ids=spaced, scored_tokens=choices.tokens_after_space)
            )
        probabilities = choices.probabilities(first, after_space)
        for choice, probability in zip(choices.texts, probabilities, strict=True):
            self.answer.choice_probabilities.add(choice=choice, probability=probability)
        self.answer.text = choices.texts[probabilities.index(max(probabilities))]
        self.answer.finish_reason = pb.FINISH_REASON_STOP
        yield self.answer.text

    async def _scores(self, request: EngineRequest) -> dict[int, float]:
        async with aclosing(self._steps(request)) as steps:
            return [step async for step in steps][-1].logprobs

    async def _steps(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        receipt, since = self.answer.receipt, time.perf_counter()
        async with aclosing(self._engine.generate(request)) as steps:
            async for step in steps:
                now = time.perf_counter()
                self._stopwatch.add("generate" if receipt.sampler else "prefill", now - since)
                since = now
                if not receipt.sampler:
                    receipt.sampler = step.sampler
                    cached = int(min(step.cached_prompt_tokens, request.cached_before))
                    receipt.cached_prompt_tokens = cached
                    metrics.FIRST_TOKEN.observe(self._stopwatch.elapsed)
                    metrics.TOKENS.labels("prompt").inc(receipt.prompt_tokens)
                    metrics.TOKENS.labels("cached_prompt").inc(cached)
                if math.isnan(step.logprobs.get(step.token_id, 0)):
                    raise UserFacingError(NOT_NUMBERS)
                receipt.generated_tokens += 1
                metrics.TOKENS.labels("generated").inc()
                metrics.SAMPLED_TOKENS.labels(step.sampler).inc()
                yield step
