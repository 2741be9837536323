"""The vLLM engine: an embedded AsyncLLM that is handed visual tokens, never pixels."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs.engine import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from telecine_server.engine.base import Engine, EngineRequest, Step, VisualInput
from telecine_server.engine.vllm.marks import KERNELS, UNRANKED, wants_kernels
from telecine_server.errors import CannotStart, Unavailable
from telecine_server.limits import MAX_LOGPROBS
from telecine_server.models.family import Family
from telecine_server.settings import Settings

# GPU memory left outside vLLM for the tower's activations and the frames read ahead.
_WORKING_BYTES = 4 * 2**30


class VllmEngine(Engine):
    name = "vllm"

    def __init__(self, family: Family, max_model_len: int, settings: Settings) -> None:
        if family.device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            share = (free - settings.device_cache_bytes - _WORKING_BYTES) / total - 0.05
            if share <= 0:
                raise CannotStart(f"{free / 2**30:.1f} GiB of free GPU memory is too little")
            platform: dict[str, Any] = {
                "gpu_memory_utilization": share,
                "max_num_batched_tokens": 8192,
            }
        else:
            # Questions share whole blocks of a video's prefill, and the default here is 128.
            platform = {"enforce_eager": True, "block_size": 32}
        try:
            config = AsyncEngineArgs(
                model=str(family.checkpoint.folder),
                served_model_name=family.checkpoint.name,
                dtype=family.precision.language,
                max_model_len=max_model_len,
                worker_cls="telecine_server.engine.vllm.worker.TelecineWorker",
                additional_config={KERNELS: settings.sampler != "vllm"},
                enable_prefix_caching=True,
                enable_mm_embeds=True,
                limit_mm_per_prompt={"image": 0},  # Leaves vLLM's copy of the tower unloaded.
                mm_processor_cache_gb=0,
                skip_mm_profiling=True,
                use_tqdm_on_load=False,
                **platform,
            ).create_engine_config()
            # A video is one item, and must fit these whole. They have no argument of their own.
            scheduler = config.scheduler_config
            largest = max(max_model_len, scheduler.max_num_batched_tokens)
            scheduler.encoder_cache_size = scheduler.max_num_encoder_input_tokens = largest
            self._has_kernels = wants_kernels(config)
            self._llm = AsyncLLM.from_vllm_config(config)
        except (RuntimeError, ValueError) as error:
            raise CannotStart(f"vLLM did not start: {str(error).splitlines()[0]}") from error

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        scored = list(request.scored_tokens) or None
        sampling = SamplingParams(
            max_tokens=request.max_tokens,
            **vars(request.sampling),
            logprobs=None if scored else self._logprobs(request.logprobs),
            logprob_token_ids=scored,
            allowed_token_ids=scored if request.only_scored else None,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        outputs = self._llm.generate(await _prompt(request), sampling, uuid.uuid4().hex)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    for step in _steps(output):
                        yield step
        except EngineDeadError as error:
            raise Unavailable("the vLLM engine has stopped") from error

    def _logprobs(self, asked: int | None) -> int | None:
        if asked:
            return MAX_LOGPROBS  # vLLM would compile a kernel for each other number.
        return 0 if self._has_kernels else asked  # The kernels leave their mark in these.

    @property
    def alive(self) -> bool:
        return not self._llm.errored

    def close(self) -> None:
        self._llm.shutdown()


async def _prompt(request: EngineRequest) -> Any:
    if not request.visuals:
        return tokens_input(request.token_ids)
    embeddings = [
        await asyncio.to_thread(tensor.cpu) if tensor.is_cuda else tensor
        for tensor in (visual.embeddings for visual in request.visuals)
    ]
    # vLLM's SmolVLM knows only images, so a whole video goes as one.
    items = MultiModalKwargsItems.from_hf_inputs(
        {"image_embeds": embeddings}, {"image_embeds": MultiModalFieldConfig.batched("image")}
    )
    keys = [visual.key for visual in request.visuals]
    ranges = [_placeholder(visual) for visual in request.visuals]
    return mm_input(request.token_ids, items, {"image": keys}, {"image": ranges})


def _placeholder(visual: VisualInput) -> Any:
    first, last = int(visual.positions[0]), int(visual.positions[-1])
    is_embed = torch.zeros(last + 1 - first, dtype=torch.bool)
    is_embed[visual.positions - first] = True
    return PlaceholderRange(offset=first, length=len(is_embed), is_embed=is_embed)


def _steps(output: Any) -> Iterator[Step]:
    (completion,) = output.outputs
    scores, last = completion.logprobs, len(completion.token_ids) - 1
    for n, token in enumerate(completion.token_ids):
        yield Step(
            token,
            "triton" if scores and scores.ranks[scores.start_indices[n]] == UNRANKED else "vllm",
            cached_prompt_tokens=output.num_cached_tokens or 0,
            logprobs={other: each.logprob for other, each in scores[n].items()} if scores else {},
            stopped=n == last and completion.finish_reason == "stop",
        )
