"""Rounding, ranking and random noise, which the sampling kernels must all do alike."""

import torch
import triton
import triton.language as tl

ID_BITS = tl.constexpr(24)
LAST_ID = tl.constexpr(2**24 - 1)
BELOW_ALL = tl.constexpr(-(2**56))
ABOVE_ALL = tl.constexpr(2**56)


@triton.jit  # type: ignore[untyped-decorator]
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To the nearest value that the model's dtype holds, as its own head would. Stays float32."""
    if DTYPE.is_bf16():  # The interpreter's cast truncates, so round the bits.
        bits = values.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        rounded = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    else:
        rounded = values.to(DTYPE).to(tl.float32)
    return rounded


@triton.jit  # type: ignore[untyped-decorator]
def rank_key(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """An integer that orders by score, then by lowest id, so no two tie. NaN counts as -inf."""
    bits = tl.where(scores == scores, scores, float("-inf")).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << ID_BITS) | (tokens ^ LAST_ID)


@triton.jit  # type: ignore[untyped-decorator]
def token_of(key: tl.tensor) -> tl.tensor:
    return (key & LAST_ID) ^ LAST_ID


@triton.jit  # type: ignore[untyped-decorator]
def _scramble(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser: a permutation in which each input bit moves every output bit."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit  # type: ignore[untyped-decorator]
def gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Noise that depends on nothing else, so a seeded draw does not depend on the batch.

    Philox would cost several times as much for each token, and show beside the read of the head.
    """
    step = _scramble(position.to(tl.uint32) + 1)
    first = _scramble(seed.to(tl.uint32) ^ step)
    second = _scramble((seed >> 32).to(tl.uint32) + _scramble(first + step))
    bits = _scramble(_scramble(tokens.to(tl.uint32) + first) ^ second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners come from near 0, where 1 - uniform would round, so take the series of the log there.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform)))


def gumbel_reference(seed: torch.Tensor, position: torch.Tensor, count: int) -> torch.Tensor:
    """`gumbel` in PyTorch, for tokens 0 to `count`: [rows, count], float64."""
    low = 0xFFFFFFFF

    def scramble(bits: torch.Tensor) -> torch.Tensor:
        bits = bits & low
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & low
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & low
        return bits ^ (bits >> 16)

    seed, step = seed[:, None], scramble(position[:, None] + 1)
    first = scramble(seed ^ step)
    second = scramble((seed >> 32) + scramble(first + step))
    bits = scramble(scramble(torch.arange(count, device=seed.device) + first) ^ second)
    return -(-(-(bits.double() + 0.5) / 2**32).log1p()).log()
