"""Plans a checkpoint's GPU memory as the server starts, and holds the server to its share."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig

from telecine_server.config import ServerConfig
from telecine_server.errors import CannotStart, first_line
from telecine_server.memory.card import Card
from telecine_server.memory.footprint import Footprint, footprint_of
from telecine_server.memory.plan import MemoryPlan, PlanOptions, plan_memory
from telecine_server.memory.refusal import refusal
from telecine_server.memory.weights import Weights
from telecine_server.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# With one of these the user has sized vLLM's memory, so vLLM decides whether the model fits.
_SIZED_BY_USER = {"gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"}
_RANGES = {
    "cpu_offload_gb": (0, 10**6),
    "gpu_memory_utilization": (0.001, 1),
    "max_num_batched_tokens": (1, 10**8),
    "max_num_seqs": (1, 10**8),
    "pipeline_parallel_size": (1, 1024),
    "tensor_parallel_size": (1, 1024),
}
# Out of the plan's spare: for cuBLAS's workspace, and for gaps between the allocator's blocks.
_ALLOCATOR_SLACK = 128 * 2**20


def estimate(
    checkpoint: Checkpoint, runs_tower: bool, trust_remote_code: bool = False
) -> Footprint:
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
        return footprint_of(config, runs_tower, trust_remote_code)
    except Exception as error:  # Each architecture's code fails in its own way.
        raise CannotStart(
            f"the size of {checkpoint.name} does not follow from its config: {first_line(error)}"
        ) from error


def plan_or_refuse(
    card: Card, checkpoint: Checkpoint, settings: ServerConfig, runs_tower: bool
) -> MemoryPlan:
    _check_numbers(settings.vllm_options)
    options = PlanOptions(
        settings.dtype,
        settings.max_model_len,
        settings.device_cache_bytes,
        settings.decoder,
        settings.vllm_options,
    )
    try:
        model = estimate(checkpoint, runs_tower, settings.trust_remote_code)
    except CannotStart as error:
        log.warning("%s. Its weights are taken to fill half of the GPU", error)
        half = Weights(vision=1, language=card.total // 2, quantisable=0)
        return plan_memory(card, Footprint(half, runs_tower), options)
    plan = plan_memory(card, model, options)
    if not (plan.fits or _SIZED_BY_USER & settings.vllm_options.keys()):
        raise CannotStart(f"{checkpoint.name} does not fit: {refusal(plan)}")
    return plan


def _check_numbers(vllm_options: Mapping[str, Any]) -> None:
    """Checks the options that the plan reads before vLLM has checked them."""
    for name, (least, most) in _RANGES.items():
        value = vllm_options.get(name, least)
        if not (isinstance(value, int | float) and least <= value <= most):
            raise CannotStart(f"vLLM's {name} must be from {least} to {most}, not {value!r}")


def limit_server(plan: MemoryPlan) -> None:
    """Caps this process's GPU memory at its share. Call it once the tower is loaded.

    An allocation beyond the share then fails in the server, and cannot make vLLM fail later.
    """
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + plan.server + _ALLOCATOR_SLACK
    torch.cuda.set_per_process_memory_fraction(min(limit / plan.card.total, 1.0))
