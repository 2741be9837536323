"""A query's whole path: media, plan, prompt, visual tokens, engine, answer."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager

from telecine_proto import pb
from telecine_server import limits, metrics
from telecine_server.choices import Choices
from telecine_server.engine.base import Engine, EngineRequest, VisualInput
from telecine_server.errors import InvalidRequest, OverLimit, ServerError
from telecine_server.media.store import MediaStore
from telecine_server.models.family import Layout
from telecine_server.models.prompt import Prompt, PromptBuilder, Turn
from telecine_server.reply import Reply
from telecine_server.timing import Stopwatch
from telecine_server.validation import ROLES, token_sampling, validate
from telecine_server.visuals import Plan, Visuals


class Pipeline:
    def __init__(
        self,
        media: MediaStore,
        visuals: Visuals,
        prompts: PromptBuilder,
        engine: Engine,
        max_model_len: int,
    ) -> None:
        self._media, self._visuals, self._prompts, self._engine = media, visuals, prompts, engine
        self._max_model_len = max_model_len
        self._accepted = 0
        self._running = asyncio.Semaphore(limits.RUNNING_QUERIES)

    async def plan_frames(self, video: pb.Video) -> pb.FramePlan:
        async with self._media.open(video.media) as file:
            plan = await self._visuals.plan_video(file, video)
        assert plan.video
        return plan.video.frames

    async def answer(self, query: pb.Query) -> AsyncGenerator[str | pb.Answer, None]:
        """Yield text as it is generated, then the answer. Closing this frees the query's work."""
        stopwatch = Stopwatch()
        validate(query)
        choices = Choices(query.choices, self._prompts.encode) if query.choices else None
        async with AsyncExitStack() as held:
            with metrics.QUEUED.track_inprogress():
                await held.enter_async_context(self._admitted(stopwatch))
                with stopwatch.stage("plan"):
                    plans, prompt = await self._plan(query, held)
                    room = self._room_to_answer(prompt, choices)
                tokens = []
                for position, plan in enumerate(plans):
                    with _naming_media(position, query):
                        holding = self._visuals.hold(plan, stopwatch)
                        tokens.append(await held.enter_async_context(holding))

            request = EngineRequest(
                prompt.token_ids,
                [
                    VisualInput(item.key, item.embeddings, positions)
                    for item, positions in zip(tokens, prompt.visual_positions, strict=True)
                ],
                max_tokens=min(query.max_tokens or limits.DEFAULT_MAX_TOKENS, room),
                sampling=token_sampling(query),
                logprobs=query.logprobs if query.HasField("logprobs") else None,
            )
            reply = Reply(self._engine, request, self._prompts.tokenizer, stopwatch)
            text = reply.choose(choices) if choices else reply.write(query.stop)
            async with aclosing(text):
                async for piece in text:
                    yield piece

        receipt = reply.answer.receipt
        receipt.media.extend(item.receipt for item in tokens)
        receipt.stage_seconds.update(stopwatch.seconds)
        if query.return_prompt_token_ids:
            receipt.prompt_token_ids.extend(prompt.token_ids)
        metrics.LATENCY.observe(stopwatch.elapsed)
        yield reply.answer

    @asynccontextmanager
    async def _admitted(self, stopwatch: Stopwatch) -> AsyncIterator[None]:
        if self._accepted >= limits.ACCEPTED_QUERIES:
            raise OverLimit(f"the server already holds {self._accepted} queries; try again")
        self._accepted += 1
        try:
            with metrics.IN_FLIGHT.track_inprogress():
                async with stopwatch.waiting_for(self._running):
                    yield
        finally:
            self._accepted -= 1

    async def _plan(self, query: pb.Query, held: AsyncExitStack) -> tuple[list[Plan], Prompt]:
        plans: list[Plan] = []
        turns = []
        for message in query.messages:
            parts: list[str | Layout] = []
            for part in message.parts:
                if part.HasField("text"):
                    parts.append(part.text)
                    continue
                with _naming_media(len(plans), query):
                    plans.append(await self._plan_media(part, held))
                parts.append(plans[-1].layout)
                # Stop here, so that a far too long prompt is never built.
                if (visual := sum(plan.layout.tokens for plan in plans)) >= self._max_model_len:
                    raise self._too_long(f"over {visual}")
            turns.append(Turn(ROLES[message.role], parts))
        return plans, await asyncio.to_thread(self._prompts.build, turns)

    async def _plan_media(self, part: pb.Part, held: AsyncExitStack) -> Plan:
        if part.HasField("image"):
            file = await held.enter_async_context(self._media.open(part.image))
            return await self._visuals.plan_image(file)
        file = await held.enter_async_context(self._media.open(part.video.media))
        return await self._visuals.plan_video(file, part.video)

    def _room_to_answer(self, prompt: Prompt, choices: Choices | None) -> int:
        room = self._max_model_len - len(prompt.token_ids)
        if room < (2 if choices and choices.tokens_after_space else 1):
            raise self._too_long(str(len(prompt.token_ids)))
        return room

    def _too_long(self, tokens: str) -> InvalidRequest:
        return InvalidRequest(
            f"the prompt is too long: it has {tokens} tokens, and the model's context holds "
            f"{self._max_model_len} with the answer. Use fewer frames, fewer images or less text"
        )


@contextmanager
def _naming_media(position: int, query: pb.Query) -> Iterator[None]:
    """Says which image or video failed, when a query has several."""
    try:
        yield
    except ServerError as error:
        count = sum(not part.HasField("text") for each in query.messages for part in each.parts)
        if count == 1:
            raise
        raise type(error)(f"image or video {position + 1} of {count}: {error}") from error
