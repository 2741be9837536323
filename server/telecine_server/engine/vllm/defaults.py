"""The engine arguments that telecine gives vLLM unless the user gives others."""

from typing import Any

import torch

from telecine_media.host import usable_memory
from telecine_server.device import has_cuda_toolkit
from telecine_server.memory.plan import MemoryPlan

_HOPPER, _BLACKWELL = 9, 10  # Major compute capabilities.
_CPU_KV_CACHE_BYTES = 2 * 2**30


def default_arguments(memory: MemoryPlan | None) -> dict[str, Any]:
    """Returns the defaults for a GPU with this memory plan, or for a CPU if there is no plan."""
    defaults: dict[str, Any] = {
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",
        "use_tqdm_on_load": False,
    }
    if not memory:
        defaults["kv_cache_memory_bytes"] = min(_CPU_KV_CACHE_BYTES, usable_memory() // 4)
        # Questions share only whole blocks of a video's prefill, and a CPU's default block is 128.
        return defaults | {"enforce_eager": True, "block_size": 32, "skip_mm_profiling": True}
    defaults["gpu_memory_utilization"] = memory.vllm / memory.card.total
    if not has_cuda_toolkit():
        # vLLM would choose FlashInfer's kernels in these cases, and fail to compile them.
        defaults["gdn_prefill_backend"] = "triton"
        major, _ = torch.cuda.get_device_capability()
        is_fp8 = str(memory.options.vllm_options.get("kv_cache_dtype")).startswith("fp8")
        if major == _BLACKWELL or (is_fp8 and major != _HOPPER):
            defaults["attention_backend"] = "TRITON_ATTN"
    return defaults | memory.batch._asdict()
