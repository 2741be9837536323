"""vLLM's configuration for a model on this host."""

from dataclasses import fields
from typing import Any

import torch
from vllm.engine.arg_utils import AsyncEngineArgs

from telecine_server.config import ServerConfig
from telecine_server.engine.vllm.defaults import default_arguments
from telecine_server.engine.vllm.worker_protocol import KERNELS, SHARED_TOKENS
from telecine_server.errors import CannotStart
from telecine_server.memory.plan import MemoryPlan
from telecine_server.models.adapter import ModelAdapter
from telecine_server.models.lora import Lora

_FIT_TO_MEMORY = -1
_LORA_RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512
# A hybrid model's blocks are hundreds of tokens long, and each question would prefill the last.
_HYBRID_MATCH_UNIT = 16
# These would make vLLM read other files than telecine does, or change what its results mean.
_REFUSED = "revision", "tokenizer", "logprobs_mode", "video_pruning_rate"


def engine_config(
    model: ModelAdapter, settings: ServerConfig, lora: Lora | None, memory: MemoryPlan | None
) -> Any:
    runs_tower = model.tower is not None
    is_sharded = settings.vllm_options.get("tensor_parallel_size", 1) != 1
    kernels = settings.sampler != "vllm" and not is_sharded and not (lora and lora.changes_head)
    fixed: dict[str, Any] = {
        "model": str(model.config.checkpoint.folder),
        "served_model_name": model.config.checkpoint.name,
        "dtype": _language_dtype(model),
        "max_model_len": settings.max_model_len or _FIT_TO_MEMORY,
        "trust_remote_code": settings.trust_remote_code,
        "worker_cls": "telecine_server.engine.vllm.worker.TelecineWorker",
        "additional_config": {KERNELS: kernels, SHARED_TOKENS: runs_tower},
    }
    if runs_tower:
        fixed |= {
            "enable_mm_embeds": True,
            "limit_mm_per_prompt": {"image": 0, "video": 0},  # Leaves vLLM's tower unloaded.
            "mm_processor_cache_gb": 0,
            "skip_mm_profiling": True,
        }
    if lora:
        rank = next((rank for rank in _LORA_RANKS if rank >= lora.rank), lora.rank)
        fixed |= {"enable_lora": True, "max_lora_rank": rank}
    known = {field.name for field in fields(AsyncEngineArgs)}
    for name in settings.vllm_options:
        if name not in known:
            raise CannotStart(f"vLLM has no engine option {name!r}")
        if name in fixed or name in _REFUSED:
            raise CannotStart(f"vLLM's {name} is telecine's to set: see telecine serve --help")

    options = default_arguments(memory) | settings.vllm_options | fixed
    if is_sharded:  # Shared tokens reach only this host's processes.
        options.setdefault("distributed_executor_backend", "mp")
    arguments = AsyncEngineArgs(**options)
    config = arguments.create_engine_config()
    if config.model_config.runner_type != "generate" or config.model_config.is_encoder_decoder:
        raise ValueError("it is not a model that continues a conversation")
    if config.model_config.is_hybrid and config.cache_config.enable_prefix_caching:
        config.cache_config.prefix_match_unit = arguments.prefix_match_unit or _HYBRID_MATCH_UNIT
    if runs_tower:
        # A video is one item, and must fit these whole. They cost no GPU memory: see model_hooks.
        scheduler = config.scheduler_config
        largest = max(config.model_config.max_model_len, scheduler.max_num_batched_tokens)
        scheduler.encoder_cache_size = scheduler.max_num_encoder_input_tokens = largest
    return config


def _language_dtype(model: ModelAdapter) -> torch.dtype:
    config = model.config
    layers = getattr(config.hf_config.get_text_config(), "layer_types", None) or ()
    if config.device.type != "cpu" or "linear_attention" not in layers:
        return config.precision.language
    if config.options.dtype not in ("auto", "bfloat16"):
        raise CannotStart("on a CPU, vLLM runs this model's linear attention only in bfloat16")
    return torch.bfloat16
