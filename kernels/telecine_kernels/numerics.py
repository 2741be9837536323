"""Rounding, ranking and random noise, which the sampling kernels must all do alike."""

import torch
import triton
import triton.language as tl

ID_BITS = tl.constexpr(24)
LAST_ID = tl.constexpr(2**24 - 1)
# A rank key is 32 bits of score above 24 bits of id, so these bound every key.
MIN_KEY = tl.constexpr(-(2**56))
MAX_KEY = tl.constexpr(2**56)


@triton.jit  # type: ignore[untyped-decorator]
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds float32 values to `DTYPE`, as the model's own head would, and returns float32."""
    if DTYPE.is_bf16():  # The interpreter's cast truncates, so round the bits.
        bits = values.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        rounded = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    else:
        rounded = values.to(DTYPE).to(tl.float32)
    return rounded


@triton.jit  # type: ignore[untyped-decorator]
def rank_key(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Packs a score and a token id into an integer that orders by score, then by lowest id.

    No two tokens tie, and one `tl.max` gives both the best score and its token. NaN counts as -inf.
    """
    bits = tl.where(scores == scores, scores, float("-inf")).to(tl.int32, bitcast=True)
    # A float is a sign and a magnitude. This makes it two's complement, with -0.0 equal to 0.0.
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << ID_BITS) | (tokens ^ LAST_ID)


@triton.jit  # type: ignore[untyped-decorator]
def token_of(key: tl.tensor) -> tl.tensor:
    """Returns the token id in a rank key."""
    return (key & LAST_ID) ^ LAST_ID


@triton.jit  # type: ignore[untyped-decorator]
def _fmix32(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser: a permutation in which each input bit moves every output bit."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit  # type: ignore[untyped-decorator]
def gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Returns Gumbel noise from a hash of the arguments, so that the batch cannot change a sample.

    Philox would cost several times as much for each token, enough to slow the pass over the head.
    """
    step = _fmix32(position.to(tl.uint32) + 1)
    first = _fmix32(seed.to(tl.uint32) ^ step)
    second = _fmix32((seed >> 32).to(tl.uint32) + _fmix32(first + step))
    bits = _fmix32(_fmix32(tokens.to(tl.uint32) + first) ^ second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners come from near 0, where 1 - uniform would round, so use a series for the log.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform)))


def gumbel_reference(seed: torch.Tensor, position: torch.Tensor, count: int) -> torch.Tensor:
    """Computes `gumbel` in PyTorch for the first `count` tokens, as [rows, count] of float64."""
    low = 0xFFFFFFFF

    def fmix32(bits: torch.Tensor) -> torch.Tensor:
        bits = bits & low
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & low
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & low
        return bits ^ (bits >> 16)

    seed, step = seed[:, None], fmix32(position[:, None] + 1)
    first = fmix32(seed ^ step)
    second = fmix32((seed >> 32) + fmix32(first + step))
    bits = fmix32(fmix32(torch.arange(count, device=seed.device) + first) ^ second)
    uniform = (bits.double() + 0.5) / 2**32
    return -torch.log(-torch.log1p(-uniform))
