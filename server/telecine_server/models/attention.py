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

# Qwen's towers pack their frames and windows into one call only for a name with "flash" in it.
VARLEN, SDPA = "telecine_flash", "sdpa"

# vLLM's copy comes first, because it has FlashAttention 3 for Hopper.
_SOURCES = (
    "telecine_server.engine.vllm.flash:flash_attn_varlen_func",
    "flash_attn:flash_attn_varlen_func",
)

Varlen = Callable[..., torch.Tensor]


def choose_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """Returns the name to set as a config's `_attn_implementation`, once its module is built."""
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
    cu_seq_lens_q: torch.Tensor | None = None,
    max_length_q: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Takes unpadded [images, heads, patches, size], and returns [images, patches, heads, size]."""
    images, _, length, _ = query.shape
    bounds = cu_seq_lens_q  # Given when one long row holds all the images.
    if bounds is None:
        bounds = torch.arange(images + 1, dtype=torch.int32, device=query.device) * length
    packed = varlen(
        *(tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)),
        cu_seqlens_q=bounds,
        cu_seqlens_k=bounds,
        max_seqlen_q=max_length_q or length,
        max_seqlen_k=max_length_q or length,
        softmax_scale=scaling,
    )
    return packed.unflatten(0, (images, length)), None
