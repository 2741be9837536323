"""vLLM's copy of flash-attn, for the vision tower. Importing this fails where there is none."""

from functools import partial

import torch

from telecine_server.engine.vllm.environment import prepare_environment

prepare_environment(torch.device("cuda"))

from vllm import vllm_flash_attn  # noqa: E402

flash_attn_varlen_func = partial(
    vllm_flash_attn.flash_attn_varlen_func,
    fa_version=3 if vllm_flash_attn.is_fa_version_supported(3) else 2,
)
