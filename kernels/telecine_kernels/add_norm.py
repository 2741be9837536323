"""A residual addition and the LayerNorm or RMSNorm after it, in one pass."""

import torch
import triton
import triton.language as tl
from torch.nn.functional import layer_norm, rms_norm

from telecine_kernels.numerics import round_to

# Rows for each program. The interpreter's time goes by operations, so it gets more.
ROWS = 256 if triton.knobs.runtime.interpret else 1
NUM_WARPS = 4


@triton.jit(do_not_specialize=["row_count"])  # type: ignore[untyped-decorator]
def add_norm_kernel(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    row_count: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < row_count) & (column < WIDTH)
    at = row.to(tl.int64) * WIDTH + column
    dtype = residual_ptr.dtype.element_ty
    values = tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)
    values = round_to(values + tl.load(update_ptr + at, inside, 0.0).to(tl.float32), dtype)
    tl.store(residual_ptr + at, values, inside)

    if bias_ptr is not None:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
    values *= tl.load(weight_ptr + column, column < WIDTH).to(tl.float32)
    if bias_ptr is not None:
        values += tl.load(bias_ptr + column, column < WIDTH).to(tl.float32)
    tl.store(update_ptr + at, round_to(values, dtype), inside)


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    epsilon: float,
) -> torch.Tensor:
    """Adds `update` to `residual` in place, and returns the sum's norm in `update`'s memory.

    With a bias it is LayerNorm, and without one RMSNorm.
    """
    if not (residual.is_contiguous() and update.is_contiguous() and residual.shape == update.shape):
        raise ValueError("the residual and its update must be contiguous, and of one shape")
    width = residual.shape[-1]
    rows = residual.numel() // width
    add_norm_kernel[(triton.cdiv(rows, ROWS),)](
        residual,
        update,
        weight,
        bias,
        rows,
        epsilon,
        WIDTH=width,
        ROWS=ROWS,
        BLOCK=triton.next_power_of_2(width),
        num_warps=NUM_WARPS,
    )
    return update


def add_norm_reference(
    residual: torch.Tensor,
    update: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    epsilon: float,
) -> torch.Tensor:
    """Computes `add_norm` in PyTorch."""
    residual += update
    if bias is None:
        return update.copy_(rms_norm(residual, weight.shape, weight, epsilon))
    return update.copy_(layer_norm(residual, weight.shape, weight, bias, epsilon))
