"""The vision tower's attention: flash-attn's variable-length kernel if it works here, else SDPA."""

import logging
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

log = logging.getLogger(__name__)

VARLEN, SDPA = "telecine_varlen", "sdpa"

# vLLM's copy comes first, because it has FlashAttention 3 for Hopper.
_SOURCES = (
    "telecine_server.engine.vllm.flash:flash_attn_varlen_func",
    "flash_attn:flash_attn_varlen_func",
)

Varlen = Callable[..., torch.Tensor]


def choose_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """The name to give transformers as `attn_implementation`."""
    if device.type != "cuda" or dtype == torch.float32:
        return SDPA
    for source in _SOURCES:
        try:
            return register_varlen(pkgutil.resolve_name(source), device, dtype, head_size)
        except ImportError:
            continue
        except Exception as error:
            log.warning("%s is left out: %s", source, error)
    return SDPA


def register_varlen(
    varlen: Varlen, device: torch.device, dtype: torch.dtype, head_size: int
) -> str:
    """Raises unless the function agrees with SDPA."""
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 2, 4, 100, head_size, generator=random).to(device, dtype)
    ours, _ = _attend(varlen, None, *inputs)
    theirs = scaled_dot_product_attention(*inputs).transpose(1, 2)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02)
    AttentionInterface.register(VARLEN, partial(_attend, varlen))
    return VARLEN


def _attend(
    varlen: Varlen,
    module: object,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    scaling: float | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """[pictures, heads, patches, size] in; [pictures, patches, heads, size] out. No padding."""
    pictures, _, length, _ = query.shape
    bounds = torch.arange(pictures + 1, dtype=torch.int32, device=query.device) * length
    packed = varlen(
        *(tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)),
        cu_seqlens_q=bounds,
        cu_seqlens_k=bounds,
        max_seqlen_q=length,
        max_seqlen_k=length,
        softmax_scale=scaling,
    )
    return packed.unflatten(0, (pictures, length)), None
