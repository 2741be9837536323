"""The fused LM head and sampler: from hidden states to a token and its log-probability.

Sampling is Gumbel-max: the token is the argmax of logit / temperature + noise. An argmax and a
log-sum-exp can both be computed in pieces, so the head is read once and no logits need be stored.

1. `tile_stats_kernel` multiplies one tile of the head by a block of rows. For each row it stores
   the tile's winner as a rank key, and three statistics: the largest logit, the sum of
   exp(logit - largest), and the winner's logit.
2. `reduce_tiles_kernel` reduces one row's tiles to its token and log-probability.

A row with top-k, top-p or min-p is "filtered", and cannot be sampled tile by tile. The first kernel
stores its logits and adds no noise, and the second samples it with `sample_top_k_top_p`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from telecine_kernels.numerics import (
    MIN_KEY,
    gumbel,
    gumbel_reference,
    rank_key,
    round_to,
    token_of,
)
from telecine_kernels.top_k_top_p import sample_top_k_top_p
from telecine_kernels.top_k_top_p_reference import apply_top_k_top_p

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Tokens in a tile. The interpreter's time goes by operations, not their size, so it gets more.
TILE = 4096 if _INTERPRETED else 128
# The fused head is compiled for these numbers of rows. It reads the head again for each 64 more.
ROW_BLOCKS = 16, 32, 64
_BLOCK_HIDDEN = tl.constexpr(64)
# These may be slices of vLLM's tensors. Triton would compile again for each new alignment.
_INDEX_TABLES = ["slots_ptr", "positions_ptr"]


class SamplingTensors(NamedTuple):
    """The sampling parameters of a batch. Row i uses the settings and seed at `slots[i]`."""

    slots: torch.Tensor  # [rows], int32
    positions: torch.Tensor  # [rows], int64. With the seed, it decides the noise.
    # [slots, 4], float32: temperature (0 is greedy), top-k (inf is none), top-p and min-p.
    settings: torch.Tensor
    seeds: torch.Tensor  # [slots], int64


class SampledTokens(NamedTuple):
    """Each row's token and its log-probability."""

    tokens: torch.Tensor  # [rows], int64. Always in the vocabulary.
    logprobs: torch.Tensor  # [rows], float32, before temperature and filters. NaN if a logit is.


@triton.jit  # type: ignore[untyped-decorator]
def _load_settings(settings_ptr: tl.tensor, slot: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    at = settings_ptr + slot * 4
    temperature, top_k = tl.load(at), tl.load(at + 1)
    top_p, min_p = tl.load(at + 2), tl.load(at + 3)
    is_filtered = (temperature > 0) & ((top_k < VOCAB) | (top_p < 1) | (min_p > 0))
    return temperature, is_filtered, top_k, top_p, min_p


@triton.jit  # type: ignore[untyped-decorator]
def _tile_logits(head_rows: tl.tensor, hidden_rows: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """Returns logits as [tokens, rows], so a small batch is the tensor cores' narrow side."""
    k = tl.arange(0, _BLOCK_HIDDEN)
    weights_ptr, states_ptr = head_rows[:, None] + k[None, :], hidden_rows[None, :] + k[:, None]
    sums = tl.zeros((head_rows.numel, hidden_rows.numel), tl.float32)
    for start in range(0, HIDDEN, _BLOCK_HIDDEN):
        if HIDDEN % _BLOCK_HIDDEN.value == 0:
            weights, states = tl.load(weights_ptr), tl.load(states_ptr)
        else:
            weights = tl.load(weights_ptr, mask=(k < HIDDEN - start)[None, :], other=0.0)
            states = tl.load(states_ptr, mask=(k < HIDDEN - start)[:, None], other=0.0)
        if _INTERPRETED:  # The interpreter would multiply bfloat16 as integers.
            weights, states = weights.to(tl.float32), states.to(tl.float32)
        sums = tl.dot(weights, states, sums, input_precision="ieee")
        weights_ptr += _BLOCK_HIDDEN
        states_ptr += _BLOCK_HIDDEN
    return sums


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=_INDEX_TABLES)  # type: ignore[untyped-decorator]
def tile_stats_kernel(
    hidden_ptr: tl.tensor,
    head_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    row_count: tl.tensor,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,  # 0 to read the logits in place of computing them.
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # Row blocks vary fastest, so that those after the first find the tile in the L2 cache.
    tile, tiles = tl.program_id(1), tl.num_programs(1)
    tokens = tile * TILE + tl.arange(0, TILE)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real_row, real_token = rows < row_count, (tokens < VOCAB)[:, None]
    # Padding repeats the last row or token, so the loads need no mask. Offsets are 64-bit, because
    # a large head has more elements than int32 can count.
    rows = tl.minimum(rows, row_count - 1).to(tl.int64)
    slots = tl.load(slots_ptr + rows)
    temperature, is_filtered = _load_settings(settings_ptr, slots, VOCAB)[:2]

    logit_ptrs = logits_ptr + rows[None, :] * VOCAB + tokens[:, None]
    if HIDDEN:
        head_rows = head_ptr + tl.minimum(tokens, VOCAB - 1).to(tl.int64) * HIDDEN
        logits = _tile_logits(head_rows, hidden_ptr + rows * HIDDEN, HIDDEN)
        logits = round_to(logits, head_ptr.dtype.element_ty)
        tl.store(logit_ptrs, logits, mask=real_token & (real_row & is_filtered)[None, :])
    else:
        logits = tl.load(logit_ptrs, mask=real_token).to(tl.float32)
    logits = tl.where(real_token, logits, float("-inf"))

    # The maximum skips NaN, but the sum does not, so a NaN logit shows in the log-probability.
    max_logit = tl.max(tl.where(logits == logits, logits, float("-inf")), axis=0)
    sum_exp = tl.sum(
        tl.exp(logits - tl.where(max_logit > float("-inf"), max_logit, 0.0)[None, :]), axis=0
    )
    scores = logits
    is_noisy = (temperature > 0) & ~is_filtered
    if tl.max(is_noisy.to(tl.int32)) > 0:
        seeds, positions = tl.load(seeds_ptr + slots), tl.load(positions_ptr + rows)
        noise = gumbel(seeds[None, :], positions[None, :], tokens[:, None])
        tempered = logits / tl.where(is_noisy, temperature, 1.0)[None, :]
        scores = tl.where(is_noisy[None, :], tempered + noise, logits)
    best = tl.max(rank_key(scores, tokens[:, None]), axis=0)
    best_logit = tl.sum(tl.where(tokens[:, None] == token_of(best)[None, :], logits, 0.0), axis=0)

    stats = stats_ptr + rows * 3 * tiles + tile
    tl.store(keys_ptr + rows * tiles + tile, best, mask=real_row)
    tl.store(stats, max_logit, mask=real_row)
    tl.store(stats + tiles, sum_exp, mask=real_row)
    tl.store(stats + 2 * tiles, best_logit, mask=real_row)


@triton.jit(do_not_specialize_on_alignment=_INDEX_TABLES)  # type: ignore[untyped-decorator]
def reduce_tiles_kernel(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    tile_lists_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tiles = (VOCAB + TILE - 1) // TILE
    tile = tl.arange(0, PADDED_TILES)
    real = tile < tiles
    stats = stats_ptr + row * 3 * tiles
    keys = tl.load(keys_ptr + row * tiles + tile, mask=real, other=MIN_KEY)
    tile_maxima = tl.load(stats + tile, mask=real, other=float("-inf"))
    max_logit = tl.max(tile_maxima)
    sum_exp = tl.sum(
        tl.load(stats + tiles + tile, mask=real, other=0.0) * tl.exp(tile_maxima - max_logit)
    )

    slot = tl.load(slots_ptr + row)
    temperature, is_filtered, top_k, top_p, min_p = _load_settings(settings_ptr, slot, VOCAB)
    if is_filtered:
        logits = logits_ptr + row * VOCAB
        token = sample_top_k_top_p(
            (logits, tile_lists_ptr + row * tiles, keys, max_logit, temperature),
            top_k,
            top_p,
            min_p,
            tl.load(seeds_ptr + slot),
            tl.load(positions_ptr + row),
            VOCAB,
            TILE,
        )
        logit = tl.load(logits + token).to(tl.float32)
    else:
        token = token_of(tl.max(keys))
        logit = tl.load(stats + 2 * tiles + token // TILE)
    tl.store(tokens_ptr + row, token)
    tl.store(logprobs_ptr + row, logit - max_logit - tl.log(sum_exp))


def sample_head(
    hidden: torch.Tensor, head: torch.Tensor, sampling: SamplingTensors, tile: int = TILE
) -> SampledTokens:
    """Samples through the fused head. `hidden` is [rows, size] and `head` [vocabulary, size]."""
    if not head.is_contiguous():
        raise ValueError("the head must be contiguous")
    logits = hidden.new_empty(len(hidden), len(head))
    rows = next((block for block in ROW_BLOCKS if block >= len(hidden)), ROW_BLOCKS[-1])
    return _sample(hidden.contiguous(), head, logits, sampling, head.shape[1], tile, rows)


def sample_logits(
    logits: torch.Tensor, sampling: SamplingTensors, tile: int = TILE
) -> SampledTokens:
    """Samples as `sample_head` does, from logits that are already computed: [rows, vocabulary]."""
    logits = logits.contiguous()
    # With a hidden size of 0, the kernel reads neither the hidden states nor the head.
    return _sample(logits, logits, logits, sampling, 0, tile, ROW_BLOCKS[0])


def _sample(
    hidden: torch.Tensor,
    head: torch.Tensor,
    logits: torch.Tensor,
    sampling: SamplingTensors,
    hidden_size: int,
    tile: int,
    row_block: int,
) -> SampledTokens:
    rows, vocabulary = logits.shape
    tile = min(tile, max(triton.next_power_of_2(vocabulary), 128))
    tiles = triton.cdiv(vocabulary, tile)
    keys = logits.new_empty(rows, tiles, dtype=torch.int64)
    stats = logits.new_empty(rows, 3, tiles, dtype=torch.float32)
    tile_stats_kernel[(triton.cdiv(rows, row_block), tiles)](
        hidden,
        head,
        logits,
        *sampling,
        keys,
        stats,
        rows,
        VOCAB=vocabulary,
        HIDDEN=hidden_size,
        TILE=tile,
        ROWS=row_block,
        num_warps=4 if row_block < 64 else 8,
        num_stages=4 if logits.element_size() == 2 else 2,
    )
    tile_lists = logits.new_empty(rows, tiles, dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    reduce_tiles_kernel[(rows,)](
        logits,
        *sampling,
        keys,
        stats,
        tile_lists,
        tokens,
        logprobs,
        VOCAB=vocabulary,
        TILE=tile,
        PADDED_TILES=triton.next_power_of_2(tiles),
        num_warps=8,
    )
    return SampledTokens(tokens, logprobs)


def sample_reference(logits: torch.Tensor, sampling: SamplingTensors) -> SampledTokens:
    """Computes `sample_logits` in PyTorch."""
    temperature, top_k, top_p, min_p = sampling.settings[sampling.slots].double().split(1, dim=1)
    scores = logits.double().masked_fill(logits.isnan(), -torch.inf)
    noise = gumbel_reference(sampling.seeds[sampling.slots], sampling.positions, logits.shape[1])
    noisy = apply_top_k_top_p(scores / temperature, top_k, top_p, min_p) + noise
    tokens = torch.where(temperature > 0, noisy, scores).argmax(-1)
    return SampledTokens(tokens, logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0])
