"""A vision tower's rotary embedding, applied in place to the queries and keys of packed QKV.

transformers makes float32 copies of both, and passes over them eight times. This reads and writes
each value once, with the same float32 arithmetic.
"""

import torch
import triton
import triton.language as tl

from telecine_kernels.numerics import round_to

# Patches for each program. The interpreter's time goes by operations, so it gets more.
ROWS = 256 if triton.knobs.runtime.interpret else 1
NUM_WARPS = 4


@triton.jit(do_not_specialize=["row_count", "period"])  # type: ignore[untyped-decorator]
def rotary_kernel(
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    row_count: tl.tensor,
    period: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None, None]
    head = tl.arange(0, BLOCK_HEADS)[None, :, None]  # The keys' heads follow the queries'.
    column = tl.arange(0, BLOCK_HALF)[None, None, :]
    angle = row % period * HALF + column
    cos = tl.load(cos_ptr + angle, column < HALF)
    sin = tl.load(sin_ptr + angle, column < HALF)

    inside = (row < row_count) & (head < 2 * HEADS) & (column < HALF)
    at = qkv_ptr + row.to(tl.int64) * (6 * HEADS * HALF) + head * (2 * HALF) + column
    first = tl.load(at, inside).to(tl.float32)
    second = tl.load(at + HALF, inside).to(tl.float32)
    dtype = qkv_ptr.dtype.element_ty
    tl.store(at, round_to(first * cos - second * sin, dtype), inside)
    tl.store(at + HALF, round_to(second * cos + first * sin, dtype), inside)


def rotary(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """Rotates `qkv`, [frames, patches, 3, heads, size]. Each table is [patches, size / 2]."""
    frames, patches, _, heads, size = qkv.shape
    if not (qkv.is_contiguous() and cos.shape == sin.shape == (patches, size // 2)):
        raise ValueError("qkv must be contiguous, with one row of each table for each patch")
    rotary_kernel[(triton.cdiv(frames * patches, ROWS),)](
        qkv,
        cos.contiguous(),
        sin.contiguous(),
        frames * patches,
        patches,
        HEADS=heads,
        HALF=size // 2,
        ROWS=ROWS,
        BLOCK_HEADS=triton.next_power_of_2(2 * heads),
        BLOCK_HALF=triton.next_power_of_2(size // 2),
        num_warps=NUM_WARPS,
    )


def rotary_reference(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """Computes `rotary` in PyTorch."""
    cos, sin = cos[:, None], sin[:, None]
    for part in qkv[:, :, 0], qkv[:, :, 1]:
        first, second = part.chunk(2, -1)
        rotated = (first * cos - second * sin).to(qkv.dtype)
        second.copy_(second * cos + first * sin)
        first.copy_(rotated)
