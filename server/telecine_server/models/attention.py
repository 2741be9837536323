"""The vision tower's attention: flash-attn's variable-length kernel if it works here, else SDPA."""

import logging
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from telecine_server.device import upload

log = logging.getLogger(__name__)

# Qwen's towers pack their frames and windows into one call only for a name with "flash" in it.
VARLEN, SDPA = "telecine_flash", "sdpa"

# vLLM's copy comes first, because it has FlashAttention 3 for Hopper.
_SOURCES = (
    "telecine_server.engine.vllm.flash:flash_attn_varlen_func",
    "flash_attn:flash_attn_varlen_func",
)

Varlen = Callable[..., torch.Tensor]


class Windows(NamedTuple):
    """The runs of a frame's patches that attend only to each other."""

    lengths: list[int]
    starts: torch.Tensor  # On the device, in int32.

    @classmethod
    def of(cls, bounds: torch.Tensor, device: torch.device) -> "Windows":
        return cls(bounds.diff().tolist(), upload(bounds[:-1].int(), device))


def attend(
    name: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, windows: Windows | None
) -> torch.Tensor:
    """Runs the named attention. Each tensor, and the result, is [frames, patches, heads, size]."""
    frames, patches, *_ = query.shape
    inputs = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if name == SDPA and not windows:
        return scaled_dot_product_attention(*inputs).transpose(1, 2)
    if name == SDPA and windows:
        parts = zip(*(tensor.split(windows.lengths, 2) for tensor in inputs), strict=True)
        return torch.cat([scaled_dot_product_attention(*part).transpose(1, 2) for part in parts], 1)
    packing = {}
    if windows:
        firsts = torch.arange(frames + 1, dtype=torch.int32, device=query.device) * patches
        bounds = (firsts[:, None] + windows.starts).flatten()[: frames * len(windows.lengths) + 1]
        packing = {"cu_seq_lens_q": bounds, "max_length_q": max(windows.lengths)}
    output: torch.Tensor = AttentionInterface()[name](None, *inputs, **packing)[0]
    return output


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
