"""Has the engine answer a prepared prompt, in text or by a choice, and accounts for its work."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from telecine_proto import pb
from telecine_server import metrics
from telecine_server.choices import Choices
from telecine_server.engine.base import Engine, EngineRequest, Step
from telecine_server.timing import Stopwatch


class Reply:
    """Run `write` or `choose` to its end, and `answer` is complete but for the media receipts."""

    def __init__(self, engine: Engine, request: EngineRequest, stopwatch: Stopwatch) -> None:
        self._engine, self._request, self._stopwatch = engine, request, stopwatch
        self.answer = pb.Answer(receipt=pb.Receipt(prompt_tokens=len(request.token_ids)))

    async def write(self, tokenizer: Tokenizer) -> AsyncGenerator[str, None]:
        stream = DecodeStream(skip_special_tokens=True)
        pieces: list[str] = []
        async with aclosing(self._steps(self._request)) as steps:
            async for step in steps:
                piece = "".join(stream.step(tokenizer, token) or "" for token in step.token_ids)
                # The space after a template's "Assistant:" is no part of the reply.
                if piece := piece if pieces else piece.lstrip():
                    pieces.append(piece)
                    yield piece
        self.answer.text = "".join(pieces)
        self.answer.finish_reason = (
            pb.FINISH_REASON_STOP if step.stopped else pb.FINISH_REASON_LENGTH
        )

    async def choose(self, choices: Choices) -> AsyncGenerator[str, None]:
        request = replace(self._request, max_tokens=1)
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
                    receipt.cached_prompt_tokens = step.cached_prompt_tokens
                    metrics.FIRST_TOKEN.observe(self._stopwatch.elapsed)
                    metrics.TOKENS.labels("prompt").inc(receipt.prompt_tokens)
                    metrics.TOKENS.labels("cached_prompt").inc(step.cached_prompt_tokens)
                receipt.generated_tokens += len(step.token_ids)
                metrics.TOKENS.labels("generated").inc(len(step.token_ids))
                metrics.SAMPLED_TOKENS.labels(step.sampler).inc(len(step.token_ids))
                yield step
