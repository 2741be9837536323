"""A request's whole path: admit, plan, embed, prompt, generate."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack

from telecine_media.frame_sampling import FramePlan
from telecine_server import metrics
from telecine_server.core import Delta, MediaPlan, Request, Result, VideoPart
from telecine_server.encode.provider import EmbeddingProvider, EncodedMedia
from telecine_server.engine.base import Engine, EngineRequest, MultiModalItem
from telecine_server.engine.watchdog import EngineWatchdog
from telecine_server.errors import naming_media
from telecine_server.inputs.planner import RequestPlanner
from telecine_server.inputs.prompt import Prompt, PromptBuilder
from telecine_server.outputs.choices import Choices
from telecine_server.outputs.processor import OutputProcessor
from telecine_server.scheduler import Scheduler
from telecine_server.timing import Stopwatch


class Pipeline:
    """Runs requests, and owns all that each one holds while it runs."""

    def __init__(
        self,
        scheduler: Scheduler,
        planner: RequestPlanner,
        provider: EmbeddingProvider,
        prompts: PromptBuilder,
        engine: Engine,
    ) -> None:
        self._scheduler, self._planner, self._provider = scheduler, planner, provider
        self._prompts, self._engine = prompts, engine
        self.watchdog = EngineWatchdog(engine)

    async def generate(
        self, request: Request, on_delta: Callable[[Delta], None] | None = None
    ) -> Result:
        """Answers a request. Cancelling this frees all of its work."""
        stopwatch, scheduler, engine = Stopwatch(), self._scheduler, self._engine
        choices = Choices(request.choices, self._prompts.encode) if request.choices else None
        min_answer_tokens = choices.answer_tokens if choices else 1

        # Everything that the request holds is on this stack, and is released in reverse order.
        async with AsyncExitStack() as held:
            hold = held.enter_async_context
            with metrics.QUEUED.track_inprogress():
                # A place among the running requests.
                await hold(scheduler.admit(stopwatch))

                # Its files, safe from eviction. A prompt that cannot fit is refused here.
                with stopwatch.stage("plan"):
                    plan = await hold(self._planner.plan(request, min_answer_tokens))

                # Host memory, and then its embeddings, pinned in the cache.
                media = await self._embed(plan.media, held, stopwatch)

                # The engine's copy of the embeddings, which lives as long as `engine_request`.
                prompt = await self._prompts.finish(plan.draft, [each.layout for each in media])
                engine_request = EngineRequest(
                    prompt.token_ids,
                    _multimodal_items(media, prompt),
                    max_tokens=1 if choices else self._prompts.max_tokens(plan.draft),
                    sampling=request.sampling,
                    logprobs=request.logprobs,
                    in_bursts=not (on_delta or request.stop),
                    cache_salt=request.cache_salt,
                )
                engine_request = await engine.prepare(engine_request, stopwatch)

                # Room in the KV cache, and the prefill that a video's questions share.
                await hold(scheduler.reserve_kv_cache(engine_request.kv_demand, stopwatch))
                await hold(self.watchdog.guard())
                engine_request = await hold(engine.share_prefix(engine_request, stopwatch))

            output = OutputProcessor(engine, engine_request, self._prompts.tokenizer, stopwatch)
            if choices:
                result = await output.choose(choices, on_delta)
            else:
                result = await output.generate(request.stop, on_delta)

        result.receipt.media = [each.receipt for each in media]
        result.receipt.stage_seconds = dict(stopwatch.seconds)
        if request.return_prompt_token_ids:
            result.receipt.prompt_token_ids = engine_request.token_ids
        metrics.LATENCY.observe(stopwatch.elapsed)
        return result

    async def _embed(
        self, plans: Sequence[MediaPlan], held: AsyncExitStack, stopwatch: Stopwatch
    ) -> list[EncodedMedia]:
        if not plans:
            return []
        inputs = [self._provider.encoder_inputs(plan) for plan in plans]
        nbytes = {each.key: each.nbytes for of_plan in inputs for each in of_plan}
        await held.enter_async_context(self._scheduler.reserve_host_memory(nbytes, stopwatch))
        media = []
        for position, plan in enumerate(plans):
            with naming_media(position, len(plans)):
                pinned = self._provider.pin(plan, inputs[position], stopwatch)
                media.append(await held.enter_async_context(pinned))
        return media

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Result, None]:
        """Yields text as it is generated, and then the result. Closing this frees the work."""
        # The work has its own task, so that a slow reader holds the answer's text and nothing else.
        deltas = asyncio.Queue[Delta | None]()
        work = asyncio.create_task(self.generate(request, deltas.put_nowait))
        work.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            while (delta := await deltas.get()) is not None:
                yield delta
            yield work.result()
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)

    async def plan_frames(self, video: VideoPart) -> FramePlan:
        """Returns the frames that a request with this video would use."""
        async with self._planner.plan_media(video) as plan:
            assert plan.video
            return plan.video.frames


def _multimodal_items(media: Sequence[EncodedMedia], prompt: Prompt) -> list[MultiModalItem]:
    return [
        MultiModalItem(modality, key, data, each.layout, positions.get(modality))
        for each, positions in zip(media, prompt.embed_positions, strict=True)
        for modality, (key, data) in each.embeddings.items()
    ]
