"""vLLM's configuration for a model on this host."""

from dataclasses import fields
from typing import Any

import torch
from vllm.engine.arg_utils import AsyncEngineArgs

from telecine_server.config import ServerConfig
from telecine_server.engine.vllm import internals
from telecine_server.engine.vllm.defaults import default_arguments
from telecine_server.engine.vllm.worker_protocol import KERNELS, SHARED_TOKENS
from telecine_server.errors import CannotStart
from telecine_server.memory.plan import MemoryPlan
from telecine_server.models.adapter import ModelAdapter
from telecine_server.models.lora import Lora

_FIT_TO_MEMORY = -1  # As max_model_len, this means the longest context that fits.
_LORA_RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512  # The values that max_lora_rank may have.
# A hybrid model's blocks are hundreds of tokens long. If only whole blocks matched the prefix
# cache, each question would prefill the video's last block again.
_HYBRID_MATCH_UNIT = 16
# These would make vLLM read other files than telecine does, or change what its results mean.
_REFUSED = "revision", "tokenizer", "logprobs_mode", "video_pruning_rate"
# Only vLLM's own sampler applies these.
_SAMPLER_OPTIONS = {"logits_processors", "watermark_config"}


def engine_config(
    model: ModelAdapter, settings: ServerConfig, lora: Lora | None, memory: MemoryPlan | None
) -> Any:
    """Returns a VllmConfig. The user's options override the defaults, but not the fixed ones."""
    fixed = _fixed_arguments(model, settings, lora)
    known = {field.name for field in fields(AsyncEngineArgs)}
    for name in settings.vllm_options:
        if name not in known:
            raise CannotStart(f"vLLM has no engine option {name!r}")
        if name in fixed or name in _REFUSED:
            raise CannotStart(f"vLLM's {name} is telecine's to set: see telecine serve --help")

    options = default_arguments(memory) | settings.vllm_options | fixed
    if _is_sharded(settings):  # Only processes on this host can open the shared tokens.
        options.setdefault("distributed_executor_backend", "mp")
    if missing := options.keys() - known:
        raise internals.MissingInternal(f"engine argument {min(missing)}")
    config = AsyncEngineArgs(**options).create_engine_config()
    if config.model_config.runner_type != "generate" or config.model_config.is_encoder_decoder:
        raise ValueError("it is not a model that continues a conversation")
    if config.model_config.is_hybrid and config.cache_config.enable_prefix_caching:
        unit = options.get("prefix_match_unit") or _HYBRID_MATCH_UNIT
        internals.set_prefix_match_unit(config, unit)
    if model.tower is not None:
        internals.check_model_class(config)
        # A video is one item, which must fit vLLM's encoder cache whole. A large budget costs no
        # GPU memory, because the tokens stay on the host.
        step_tokens = config.scheduler_config.max_num_batched_tokens
        internals.set_encoder_budget(config, max(config.model_config.max_model_len, step_tokens))
    return config


def _fixed_arguments(
    model: ModelAdapter, settings: ServerConfig, lora: Lora | None
) -> dict[str, Any]:
    """Returns the engine arguments that `--vllm-option` may not change."""
    runs_tower = model.tower is not None
    fixed: dict[str, Any] = {
        "model": str(model.config.checkpoint.folder),
        "served_model_name": model.config.checkpoint.name,
        "dtype": _language_dtype(model),
        "max_model_len": settings.max_model_len or _FIT_TO_MEMORY,
        "trust_remote_code": settings.trust_remote_code,
        "worker_cls": "telecine_server.engine.vllm.worker.TelecineWorker",
        "additional_config": {KERNELS: _kernels_apply(settings, lora), SHARED_TOKENS: runs_tower},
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
    return fixed


def _kernels_apply(settings: ServerConfig, lora: Lora | None) -> bool:
    """The kernels read the LM head's weight, so it must be whole and unchanged by a LoRA."""
    if settings.sampler == "vllm" or _is_sharded(settings):
        return False
    if _SAMPLER_OPTIONS & settings.vllm_options.keys():
        return False
    if lora and lora.changes_head:
        return False
    return internals.can_install_sampler()


def _is_sharded(settings: ServerConfig) -> bool:
    return bool(settings.vllm_options.get("tensor_parallel_size", 1) != 1)


def _language_dtype(model: ModelAdapter) -> torch.dtype:
    config = model.config
    layers = getattr(config.hf_config.get_text_config(), "layer_types", None) or ()
    if config.device.type != "cpu" or "linear_attention" not in layers:
        return config.precision.language
    if config.options.dtype not in ("auto", "bfloat16"):
        raise CannotStart("on a CPU, vLLM runs this model's linear attention only in bfloat16")
    return torch.bfloat16
