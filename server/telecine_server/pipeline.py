"""A query's whole path: plan and prompt, visual tokens, engine, answer."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace

from telecine_proto import pb
from telecine_server import limits, metrics
from telecine_server.choices import Choices
from telecine_server.encode.provider import Tokens, Visuals
from telecine_server.engine.base import Engine, EngineRequest, VisualInput
from telecine_server.errors import OverLimit
from telecine_server.inputs.planner import Plan
from telecine_server.prompting import Prompter, naming_media
from telecine_server.reply import Reply
from telecine_server.scheduler import CALLER, Admission
from telecine_server.timing import Stopwatch
from telecine_server.validation import token_sampling, validate


class Pipeline:
    def __init__(self, prompter: Prompter, visuals: Visuals, engine: Engine) -> None:
        self._prompter, self._visuals, self._engine = prompter, visuals, engine
        self._accepted = Counter[str]()  # By caller.
        self._running = Admission(limits.RUNNING_QUERIES)

    async def plan_frames(self, video: pb.Video) -> pb.FramePlan:
        async with AsyncExitStack() as held:
            plan = await self._prompter.plan_video(video, held)
        assert plan.video
        return plan.video.frames

    async def stream(self, query: pb.Query) -> AsyncGenerator[str | pb.Answer, None]:
        """Yield text as it is generated, then the answer. Closing this frees the query's work."""
        # The work runs on by itself, so a slow reader holds its answer's text and nothing else.
        events = asyncio.Queue[str | None]()
        work = asyncio.create_task(self.answer(query, events.put_nowait))
        work.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while (piece := await events.get()) is not None:
                yield piece
            yield work.result()
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)

    async def answer(
        self, query: pb.Query, write: Callable[[str], None] | None = None
    ) -> pb.Answer:
        stopwatch, builder = Stopwatch(), self._prompter.builder
        validate(query)
        choices = Choices(query.choices, builder.encode) if query.choices else None
        shortest_answer = 2 if choices and choices.tokens_after_space else 1
        async with AsyncExitStack() as held:
            with metrics.QUEUED.track_inprogress():
                await held.enter_async_context(self._admitted(stopwatch))
                with stopwatch.stage("plan"):
                    plans, prompt = await self._prompter.prompt(query, shortest_answer, held)
                tokens = await self._hold_tokens(query, plans, held, stopwatch)
                request = EngineRequest(
                    prompt.token_ids,
                    [
                        VisualInput(item.key, plan.layout, item.data, positions)
                        for item, plan, positions in zip(
                            tokens, plans, prompt.visual_positions, strict=True
                        )
                    ],
                    max_tokens=1 if choices else self._prompter.max_tokens(query, prompt),
                    sampling=token_sampling(query),
                    logprobs=query.logprobs if query.HasField("logprobs") else None,
                    in_bursts=not (write or query.stop),
                )
                request = await held.enter_async_context(self._engine.prepared(request, stopwatch))

            room = self._engine.max_model_len - len(request.token_ids)
            request = replace(request, max_tokens=min(request.max_tokens, room))
            reply = Reply(self._engine, request, builder.tokenizer, stopwatch)
            text = reply.choose(choices) if choices else reply.write(query.stop)
            async with aclosing(text):
                async for piece in text:
                    if write:
                        write(piece)

        receipt = reply.answer.receipt
        receipt.media.extend(item.receipt for item in tokens)
        receipt.stage_seconds.update(stopwatch.seconds)
        if query.return_prompt_token_ids:
            receipt.prompt_token_ids.extend(request.token_ids)
        metrics.LATENCY.observe(stopwatch.elapsed)
        return reply.answer

    @asynccontextmanager
    async def _admitted(self, stopwatch: Stopwatch) -> AsyncIterator[None]:
        caller, held = CALLER.get(), self._accepted.total()
        if held >= limits.ACCEPTED_QUERIES + (
            0 if caller in self._accepted else limits.SPARE_QUERIES
        ):
            raise OverLimit(f"the server already holds {held} queries; try again")
        self._accepted[caller] += 1
        try:
            with metrics.IN_FLIGHT.track_inprogress():
                async with stopwatch.waiting_for(self._running.turn()):
                    yield
        finally:
            self._accepted -= Counter([caller])

    async def _hold_tokens(
        self, query: pb.Query, plans: list[Plan], held: AsyncExitStack, stopwatch: Stopwatch
    ) -> list[Tokens]:
        if plans:
            await held.enter_async_context(stopwatch.waiting_for(self._visuals.room_for(plans)))
        tokens = []
        for position, plan in enumerate(plans):
            with naming_media(position, query):
                tokens.append(await held.enter_async_context(self._visuals.hold(plan, stopwatch)))
        return tokens
