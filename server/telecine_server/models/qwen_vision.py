"""The forward pass of Qwen's vision towers on a GPU, over transformers' modules and weights.

It differs from transformers' own in three ways. The rotary embedding, and each residual addition
with its norm, are one kernel each. A chunk's frames are a batch, so positions are worked out once
for a frame size. And it never waits for the GPU.
"""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn.functional import pad, silu
from transformers import vision_utils

from telecine_kernels.add_norm import add_norm, add_norm_reference
from telecine_kernels.rotary import rotary, rotary_reference
from telecine_server.device import upload
from telecine_server.models.attention import Windows, attend

log = logging.getLogger(__name__)

_KEPT_SIZES = 8
_ALIGNMENT = 8  # The fastest matrix products need rows of a multiple of 16 bytes.


class _Positions(NamedTuple):
    """What depends only on a frame's size. The tensors are on the device."""

    cos: torch.Tensor  # [patches, head size / 2]
    sin: torch.Tensor
    # Qwen3's: the entries of the learned table that each patch mixes, and their weights.
    taps: tuple[torch.Tensor, torch.Tensor] | None
    # Qwen2.5's: the order of tokens that makes each window contiguous, and the windows.
    order: torch.Tensor | None
    windows: Windows | None


class FusedQwenVision:
    """Runs the tower of Qwen2.5-VL, Qwen3-VL or Qwen3.5."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._positions = lru_cache(_KEPT_SIZES)(self._positions_of)
        self._rotary: Callable[..., None] = rotary
        self._add_norm: Callable[..., torch.Tensor] = add_norm
        for block in module.blocks:
            if hasattr(block.mlp, "gate_proj"):
                _align(block.mlp)
        try:
            self._check_kernels()
        except Exception as error:
            log.warning("the tower's kernels are left out, and PyTorch used: %s", error)
            self._rotary, self._add_norm = rotary_reference, add_norm_reference

    def __call__(self, patches: torch.Tensor, frames: int, height: int, width: int) -> torch.Tensor:
        """Takes [patches, values] on that grid. Returns the tokens, then any deepstack features."""
        module, positions = self._module, self._positions(height, width)
        hidden = module.patch_embed(patches).unflatten(0, (frames, -1))
        if positions.taps:
            entries, weights = positions.taps
            table = module.pos_embed.weight
            mixed = sum(table[entries[:, tap]] * weights[:, tap, None] for tap in range(4))
            update = mixed.to(hidden.dtype).repeat(frames, 1, 1)  # type: ignore[union-attr]
        else:
            merged = hidden.unflatten(1, (-1, module.spatial_merge_unit))
            hidden = merged[:, positions.order].flatten(1, 2)
            update = torch.zeros_like(hidden)

        levels = getattr(module, "deepstack_visual_indexes", ())
        deepstack = {}
        for number, block in enumerate(module.blocks):
            is_windowed = positions.windows and number not in module.fullatt_block_indexes
            update = self._norm(block.norm1, hidden, update)
            update = self._attention(block.attn, update, positions, bool(is_windowed))
            update = _mlp(block.mlp, self._norm(block.norm2, hidden, update), module.config)
            if number in levels:
                merger = module.deepstack_merger_list[levels.index(number)]
                deepstack[number] = merger((hidden + update).flatten(0, 1))
        tokens = module.merger(hidden.add_(update).flatten(0, 1))
        if positions.order is not None:
            tokens = tokens.unflatten(0, (frames, -1))[:, positions.order.argsort()].flatten(0, 1)
        return torch.cat([tokens, *deepstack.values()], dim=1) if deepstack else tokens

    def _norm(self, norm: Any, hidden: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        """Adds the update to `hidden` in place, and returns the norm of the sum."""
        if isinstance(norm, nn.LayerNorm):
            return self._add_norm(hidden, update, norm.weight, norm.bias, norm.eps)
        return self._add_norm(hidden, update, norm.weight, None, norm.variance_epsilon)

    def _attention(
        self, layer: Any, hidden: torch.Tensor, positions: _Positions, is_windowed: bool
    ) -> torch.Tensor:
        qkv = layer.qkv(hidden).unflatten(-1, (3, layer.num_heads, -1))
        self._rotary(qkv, positions.cos, positions.sin)
        windows = positions.windows if is_windowed else None
        query, key, value = qkv.unbind(2)
        attended = attend(layer.config._attn_implementation, query, key, value, windows)
        output: torch.Tensor = layer.proj(attended.flatten(2))
        return output

    def _positions_of(self, height: int, width: int) -> _Positions:
        module, grid = self._module, torch.tensor([[1, height, width]])
        device, merge = module.device, module.spatial_merge_size
        ids = vision_utils.get_vision_position_ids(grid, merge)
        taps = order = windows = None
        if hasattr(module, "pos_embed"):
            entries, weights = vision_utils.get_vision_interpolation_indices_and_weights(
                grid, module.num_grid_per_side, "bilinear", True, merge
            )
            taps = upload(entries, device), upload(weights, device)
        else:
            order, bounds = vision_utils.get_vision_window_index(
                grid, merge, module.window_size, module.patch_size
            )
            ids = ids.unflatten(0, (-1, merge**2))[order].flatten(0, 1)
            order, windows = upload(order, device), Windows.of(bounds, device)
        ids = upload(ids, device)
        # The second half of each table repeats the first.
        cos, sin = (table.chunk(2, -1)[0].contiguous() for table in module.rotary_pos_emb(ids, ids))
        return _Positions(cos, sin, taps, order, windows)

    @torch.inference_mode()
    def _check_kernels(self) -> None:
        """Compares each kernel with its reference at this tower's sizes, which also compiles it."""
        module, random = self._module, torch.Generator().manual_seed(0)
        block, (cos, sin, *_) = module.blocks[0], self._positions(4, 6)
        heads, width = block.attn.num_heads, module.config.hidden_size

        def sample(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=random).to(module.device, module.dtype)

        norm = sample(width), sample(width) if isinstance(block.norm1, nn.LayerNorm) else None, 1e-6
        cases: list[tuple[Any, Any, list[torch.Tensor], tuple[Any, ...]]] = [
            (rotary, rotary_reference, [sample(2, 24, 3, heads, width // heads)], (cos, sin)),
            (add_norm, add_norm_reference, [sample(5, width), sample(5, width)], norm),
        ]
        for kernel, reference, ours, settings in cases:
            theirs = [each.clone() for each in ours]
            kernel(*ours, *settings)
            reference(*theirs, *settings)
            torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


def _mlp(mlp: Any, hidden: torch.Tensor, config: Any) -> torch.Tensor:
    if config.hidden_act == "gelu_pytorch_tanh" and hasattr(mlp, "linear_fc1"):
        # cuBLAS applies this form of GELU as it writes the product.
        first = mlp.linear_fc1
        inner = torch._addmm_activation(
            first.bias, hidden.flatten(0, 1), first.weight.T, use_gelu=True
        )
        output = mlp.linear_fc2(inner).view_as(hidden)
    elif config.hidden_act == "silu" and hasattr(mlp, "gate_proj"):
        output = mlp.down_proj(silu(mlp.gate_proj(hidden), inplace=True).mul_(mlp.up_proj(hidden)))
    else:
        output = mlp(hidden)
    return cast(torch.Tensor, output)


def _align(mlp: Any) -> None:
    """Widens a gated MLP with units that output zero. Qwen2.5-VL's has 3,420."""
    more = -len(mlp.gate_proj.weight) % _ALIGNMENT
    for layer in mlp.gate_proj, mlp.up_proj:
        layer.weight = nn.Parameter(pad(layer.weight, (0, 0, 0, more)), requires_grad=False)
        layer.bias = nn.Parameter(pad(layer.bias, (0, more)), requires_grad=False)
    mlp.down_proj.weight = nn.Parameter(pad(mlp.down_proj.weight, (0, more)), requires_grad=False)
