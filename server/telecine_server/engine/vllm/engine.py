"""The vLLM engine: an embedded AsyncLLM, and the sharing of each video's prefill on it."""

import asyncio
import os
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from telecine_media.turns import CALLER
from telecine_server.config import DEFAULT_MAX_TOKENS, MAX_LOGPROBS, ServerConfig
from telecine_server.engine.base import Engine, EngineRequest, Step
from telecine_server.engine.heartbeat import Heartbeat
from telecine_server.engine.vllm.config import engine_config
from telecine_server.engine.vllm.internals import kv_cache_tokens
from telecine_server.engine.vllm.items import (
    Item,
    engine_input,
    frame_prompt,
    processed_items,
    token_item,
)
from telecine_server.engine.vllm.shared_tokens import SharedTensorPool
from telecine_server.engine.vllm.worker_protocol import HEARTBEAT_VARIABLE, UNRANKED, wants_kernels
from telecine_server.errors import CannotStart, InvalidRequest, Unavailable
from telecine_server.memory.plan import MemoryPlan
from telecine_server.models.adapter import ModelAdapter
from telecine_server.models.lora import Lora
from telecine_server.scheduler import Demand
from telecine_server.single_flight import SingleFlight
from telecine_server.timing import Stopwatch

_BURST_TOKENS = 32  # Waking a task for every token of every answer would fill the event loop.


class VllmEngine(Engine):
    """Runs the language model in vLLM's engine process, through an embedded AsyncLLM."""

    name = "vllm"

    def __init__(
        self,
        model: ModelAdapter,
        settings: ServerConfig,
        lora: Lora | None,
        memory: MemoryPlan | None,
    ) -> None:
        self._model = model
        self._heartbeat = Heartbeat.create()
        os.environ[HEARTBEAT_VARIABLE] = self._heartbeat.address
        try:
            config = engine_config(model, settings, lora, memory)
            self._llm = AsyncLLM.from_vllm_config(config)
        except CannotStart:
            raise
        except Exception as error:  # Each model's code in vLLM fails in its own way.
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise CannotStart(f"vLLM cannot serve {settings.model}: {reason}") from error
        self.modalities = model.modalities
        if model.passes_frames:
            processor = self._llm.renderer.mm_processor
            self.modalities = set(processor.info.supported_mm_limits if processor else ())
        model_config, cache_config = config.model_config, config.cache_config
        self.max_model_len, self.dtype = model_config.max_model_len, model_config.dtype
        self.kv_cache_capacity = kv_cache_tokens(config) or self.max_model_len
        self._block_size: int = cache_config.block_size
        self._has_kernels = wants_kernels(config)
        self._lora = LoRARequest("lora", 1, str(lora.folder)) if lora else None
        # Linear and sliding-window layers keep their state only where some request's prompt ended.
        # Such a model is primed with a request that ends at the video, before its questions.
        self._needs_priming = cache_config.enable_prefix_caching and (
            model_config.is_hybrid or model_config.get_sliding_window()
        )
        self._shared_tensors = SharedTensorPool()
        self._primings = SingleFlight[int]()
        self._last_prefix: Hashable = None
        self._in_engine = Counter[str]()  # Requests, by caller.
        self._aborts: set[asyncio.Task[None]] = set()

    async def prepare(self, request: EngineRequest, stopwatch: Stopwatch) -> EngineRequest:
        if self._model.passes_frames and request.mm_items:
            with stopwatch.stage("pixels"):
                request = await self._run_processor(request)
        else:
            with stopwatch.stage("cache"):
                items = [
                    token_item(item, await self._shared_tensors.share(item.key, item.data))
                    for item in request.mm_items
                ]
            request = replace(request, engine_items=items)
        prefix = _video_prefix(request)
        shared = len(prefix.token_ids)
        own = len(request.token_ids) - shared + min(request.max_tokens, DEFAULT_MAX_TOKENS)
        # Requests with no video share nothing, so each has a key of its own.
        key = _prefix_key(prefix) if shared else object()
        return replace(request, kv_demand=Demand(key, shared, own + self._block_size))

    @asynccontextmanager
    async def share_prefix(
        self, request: EngineRequest, stopwatch: Stopwatch
    ) -> AsyncIterator[EngineRequest]:
        key, shared, _ = request.kv_demand
        # With no other request since this video's last, nothing can have evicted its state.
        if not (self._needs_priming and shared) or key == self._last_prefix:
            self._last_prefix = key
            yield request
            return
        self._last_prefix = None
        prefix = _video_prefix(request)
        async with self._primings.join(key, lambda: self._prime(prefix)) as flight:
            with stopwatch.stage("prefill" if flight.is_leader else "wait"):
                cached = await flight.result
            self._last_prefix = key
            yield replace(request, cached_before=cached) if flight.is_leader else request

    async def _run_processor(self, request: EngineRequest) -> EngineRequest:
        """Has vLLM's own processor expand the prompt and turn the frames into pixels."""
        prompt = await asyncio.to_thread(
            frame_prompt, request.token_ids, request.mm_items, self._model.config.options
        )
        try:
            # vLLM's default processor cache assumes that every item it sees reaches the engine, in
            # order. Ours may be refused or reordered after this.
            (processed,) = await self._llm.renderer.render_cmpl_async([prompt], skip_mm_cache=True)
        except (ValueError, VLLMClientError) as error:
            raise _refusal(error) from error
        token_ids = processed["prompt_token_ids"]
        if len(token_ids) >= self.max_model_len:
            raise InvalidRequest(
                f"the prompt is too long: it has {len(token_ids)} tokens, and the model's context "
                f"holds {self.max_model_len} with the answer"
            )
        items = processed_items(processed, request.mm_items)
        return replace(request, token_ids=token_ids, engine_items=items)

    async def _prime(self, prefix: EngineRequest) -> int:
        """Prefills up to the end of the video, and returns how many tokens were already cached."""
        async with aclosing(self.generate(prefix)) as steps:
            return [step async for step in steps][-1].cached_prompt_tokens

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        params = self._sampling_params(request)
        request_id = uuid.uuid4().hex
        finished = False
        prompt = engine_input(request.token_ids, request.engine_items)
        if request.cache_salt:
            prompt["cache_salt"] = request.cache_salt
        # A caller's only request goes before the prefills that others have queued. Lower is sooner.
        caller = CALLER.get()
        priority = int(caller in self._in_engine)
        outputs = self._llm.generate(
            prompt, params, request_id, lora_request=self._lora, priority=priority
        )
        self._in_engine[caller] += 1
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    finished = output.finished
                    for step in _steps(output):
                        yield step
        except EngineDeadError as error:
            raise Unavailable("the vLLM engine has stopped") from error
        except VLLMClientError as error:
            raise _refusal(error) from error
        finally:
            self._in_engine[caller] -= 1
            if not self._in_engine[caller]:
                del self._in_engine[caller]
            if not finished:
                task = asyncio.create_task(self._abort(request_id, request))
                self._aborts.add(task)
                task.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str, request: EngineRequest) -> None:
        """Aborts a request, and keeps its shared tokens alive until vLLM has seen the abort.

        A worker that tried to open tokens that were gone would stop the whole engine.
        """
        with suppress(Exception):  # A stopped engine opens nothing.
            await self._llm.abort(request_id)
            await self.ping()

    def _sampling_params(self, request: EngineRequest) -> Any:
        # vLLM compiles a kernel for each number of log-probabilities, so that number is rounded up
        # to MAX_LOGPROBS wherever vLLM's sampler computes them.
        scored = list(request.scored_tokens) or None
        logprobs: int | None
        if request.only_scored:
            logprobs = None
        elif scored:
            padded = list(dict.fromkeys([*scored, *range(MAX_LOGPROBS)]))
            scored = padded[: max(len(scored), MAX_LOGPROBS)]
            logprobs = MAX_LOGPROBS if len(scored) == MAX_LOGPROBS else None
        elif request.logprobs:
            logprobs = MAX_LOGPROBS
        elif self._has_kernels:
            logprobs = 0  # The rank that comes with it says which sampler ran.
        else:
            logprobs = request.logprobs
        return SamplingParams(
            max_tokens=request.max_tokens,
            **vars(request.sampling),
            logprobs=logprobs,
            logprob_token_ids=scored,
            allowed_token_ids=scored if request.only_scored else None,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            stream_interval=_BURST_TOKENS if request.in_bursts else None,
        )

    @property
    def alive(self) -> bool:
        return not self._llm.errored

    @property
    def progress(self) -> int:
        return self._heartbeat.count

    async def ping(self) -> None:
        await self._llm.collective_rpc("barrier")

    def close(self) -> None:
        self._llm.shutdown()


def _refusal(error: Exception) -> InvalidRequest:
    return InvalidRequest(f"vLLM refuses the query: {' '.join(str(error).split())[:300]}")


def _video_prefix(request: EngineRequest) -> EngineRequest:
    """Returns what a video's questions share: the prompt to one token past the last video."""
    items: Sequence[Item] = request.engine_items
    end = max((item.end for item in items if item.is_video), default=-1) + 1
    if any(item.placeholder.offset < end < item.end for item in items):
        end -= 1  # That token starts the next item, which cannot be split.
    within = [item for item in items if item.end <= end]
    token_ids, salt = request.token_ids[:end], request.cache_salt
    return EngineRequest(token_ids, (), max_tokens=1, cache_salt=salt, engine_items=within)


def _prefix_key(prefix: EngineRequest) -> Hashable:
    """Returns a key for scheduling. A collision changes no answer: vLLM has its own hashes."""
    item_keys = (item.key for item in prefix.engine_items)
    return *item_keys, hash(tuple(prefix.token_ids)), prefix.cache_salt


def _steps(output: Any) -> Iterator[Step]:
    (completion,) = output.outputs
    flat = completion.logprobs
    last = len(completion.token_ids) - 1
    for position, token in enumerate(completion.token_ids):
        sampler, logprobs = "vllm", {}
        if flat:
            logprobs = {other: entry.logprob for other, entry in flat[position].items()}
            if flat.ranks[flat.start_indices[position]] == UNRANKED:
                sampler = "triton"
        yield Step(
            token,
            sampler,
            cached_prompt_tokens=output.num_cached_tokens or 0,
            logprobs=logprobs,
            stopped=position == last and completion.finish_reason == "stop",
        )
