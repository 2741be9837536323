"""What the server and its code inside vLLM's worker tell each other through vLLM's own fields."""

from typing import Any

from telecine_server.engine.vllm.internals import uses_v2_model_runner

# Keys of vLLM's additional_config.
KERNELS = "telecine_kernels"
SHARED_TOKENS = "telecine_shared_tokens"

# Holds the heartbeat's address. In additional_config, it would defeat vLLM's compile cache.
HEARTBEAT_VARIABLE = "TELECINE_ENGINE_HEARTBEAT"

# The rank of a token that telecine's kernels sampled, which tells the server that they did. They
# never rank the whole vocabulary, and vLLM's own ranks start at 1.
UNRANKED = -1


def wants_kernels(config: Any) -> bool:
    # Only the V2 runner has a method to replace before the LM head. vLLM uses it where Triton runs.
    return bool(config.additional_config[KERNELS]) and uses_v2_model_runner(config)
