"""What the server and its code inside vLLM's worker tell each other through vLLM's own fields."""

from typing import Any

# Keys of vLLM's additional_config.
KERNELS = "telecine_kernels"
SHARED_TOKENS = "telecine_shared_tokens"

# The rank given to a token that telecine's kernel picked. It never ranks the whole vocabulary,
# and vLLM's own ranks start at 1.
UNRANKED = -1


def wants_kernels(config: Any) -> bool:
    # Only this runner has a seam before the LM head. vLLM uses it wherever Triton runs.
    return bool(config.additional_config[KERNELS] and config.use_v2_model_runner)
