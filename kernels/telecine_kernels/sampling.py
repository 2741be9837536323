"""From hidden states to a token and its log-probability, in one pass over the LM head.

The first kernel multiplies a tile of the head by the batch and keeps four numbers for each row: the
tile's part of the log-sum-exp, and its Gumbel-max winner. The second joins the tiles. Logits are
written only for rows with a top-k, top-p or min-p cut, which then read back few of them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from telecine_kernels.numerics import (
    BELOW_ALL,
    gumbel,
    gumbel_reference,
    rank_key,
    round_to,
    token_of,
)
from telecine_kernels.top_k_top_p import sample_top_k_top_p
from telecine_kernels.top_k_top_p_reference import apply_top_k_top_p

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Tokens in a tile. The interpreter pays for each operation, and little for its size.
TILE = 4096 if _INTERPRETED else 128
# The fused head is compiled for these numbers of rows. It reads the head again for each 64 more.
ROW_BLOCKS = 16, 32, 64
_BLOCK_HIDDEN = tl.constexpr(64)
_INDEX_TABLES = ["slots_ptr", "positions_ptr"]


class SamplingTensors(NamedTuple):
    """How each row is to be sampled. Row i uses the settings and seed at `slots[i]`."""

    slots: torch.Tensor  # [rows], int32
    positions: torch.Tensor  # [rows], int64. With the seed, it decides the noise.
    # [slots, 4], float32: temperature (0 is greedy), top-k (inf is none), top-p and min-p.
    settings: torch.Tensor
    seeds: torch.Tensor  # [slots], int64


class Sampled(NamedTuple):
    tokens: torch.Tensor  # [rows], int64. Always in the vocabulary.
    logprobs: torch.Tensor  # [rows], float32, before temperature and cuts. NaN if a logit is.


@triton.jit  # type: ignore[untyped-decorator]
def _settings(settings_ptr: tl.tensor, slot: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    at = settings_ptr + slot * 4
    temperature, top_k = tl.load(at), tl.load(at + 1)
    top_p, min_p = tl.load(at + 2), tl.load(at + 3)
    is_cut = (temperature > 0) & ((top_k < VOCAB) | (top_p < 1) | (min_p > 0))
    return temperature, is_cut, top_k, top_p, min_p


@triton.jit  # type: ignore[untyped-decorator]
def _multiply(head_rows: tl.tensor, hidden_rows: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """Tokens come first, so that a small batch is the narrow side of the tensor cores' product."""
    k = tl.arange(0, _BLOCK_HIDDEN)
    weights_ptr, states_ptr = head_rows[:, None] + k[None, :], hidden_rows[None, :] + k[:, None]
    sums = tl.zeros((head_rows.numel, hidden_rows.numel), tl.float32)
    for start in range(0, HIDDEN, _BLOCK_HIDDEN):
        if HIDDEN % _BLOCK_HIDDEN.value == 0:
            weights, states = tl.load(weights_ptr), tl.load(states_ptr)
        else:
            weights = tl.load(weights_ptr, mask=(k < HIDDEN - start)[None, :], other=0.0)
            states = tl.load(states_ptr, mask=(k < HIDDEN - start)[:, None], other=0.0)
        if _INTERPRETED:  # It would multiply bfloat16 as integers.
            weights, states = weights.to(tl.float32), states.to(tl.float32)
        sums = tl.dot(weights, states, sums, input_precision="ieee")
        weights_ptr += _BLOCK_HIDDEN
        states_ptr += _BLOCK_HIDDEN
    return sums


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=_INDEX_TABLES)  # type: ignore[untyped-decorator]
def summarise_tiles_kernel(
    hidden_ptr: tl.tensor,
    head_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    figures_ptr: tl.tensor,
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
    # Padding repeats the last row or token, which spares the loads a mask. Offsets are 64-bit.
    rows = tl.minimum(rows, row_count - 1).to(tl.int64)
    slots = tl.load(slots_ptr + rows)
    temperature, is_cut = _settings(settings_ptr, slots, VOCAB)[:2]

    stored = logits_ptr + rows[None, :] * VOCAB + tokens[:, None]
    if HIDDEN:
        head_rows = head_ptr + tl.minimum(tokens, VOCAB - 1).to(tl.int64) * HIDDEN
        logits = _multiply(head_rows, hidden_ptr + rows * HIDDEN, HIDDEN)
        logits = round_to(logits, head_ptr.dtype.element_ty)
        tl.store(stored, logits, mask=real_token & (real_row & is_cut)[None, :])
    else:
        logits = tl.load(stored, mask=real_token).to(tl.float32)
    logits = tl.where(real_token, logits, float("-inf"))

    top = tl.max(tl.where(logits == logits, logits, float("-inf")), axis=0)
    total = tl.sum(tl.exp(logits - tl.where(top > float("-inf"), top, 0.0)[None, :]), axis=0)
    scores, is_noisy = logits, (temperature > 0) & ~is_cut
    if tl.max(is_noisy.to(tl.int32)) > 0:
        seeds, positions = tl.load(seeds_ptr + slots), tl.load(positions_ptr + rows)
        noise = gumbel(seeds[None, :], positions[None, :], tokens[:, None])
        tempered = logits / tl.where(is_noisy, temperature, 1.0)[None, :]
        scores = tl.where(is_noisy[None, :], tempered + noise, logits)
    best = tl.max(rank_key(scores, tokens[:, None]), axis=0)
    best_logit = tl.sum(tl.where(tokens[:, None] == token_of(best)[None, :], logits, 0.0), axis=0)

    figures = figures_ptr + rows * 3 * tiles + tile
    tl.store(keys_ptr + rows * tiles + tile, best, mask=real_row)
    tl.store(figures, top, mask=real_row)
    tl.store(figures + tiles, total, mask=real_row)
    tl.store(figures + 2 * tiles, best_logit, mask=real_row)


@triton.jit(do_not_specialize_on_alignment=_INDEX_TABLES)  # type: ignore[untyped-decorator]
def join_tiles_kernel(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    figures_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    row, tiles = tl.program_id(0).to(tl.int64), (VOCAB + TILE - 1) // TILE
    tile = tl.arange(0, PADDED_TILES)
    figures, real = figures_ptr + row * 3 * tiles, tile < tiles
    keys = tl.load(keys_ptr + row * tiles + tile, mask=real, other=BELOW_ALL)
    tops = tl.load(figures + tile, mask=real, other=float("-inf"))
    top = tl.max(tops)
    total = tl.sum(tl.load(figures + tiles + tile, mask=real, other=0.0) * tl.exp(tops - top))

    slot = tl.load(slots_ptr + row)
    temperature, is_cut, top_k, top_p, min_p = _settings(settings_ptr, slot, VOCAB)
    if is_cut:
        logits = logits_ptr + row * VOCAB
        token = sample_top_k_top_p(
            (logits, lists_ptr + row * tiles, keys, top, temperature),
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
        logit = tl.load(figures + 2 * tiles + token // TILE)
    tl.store(tokens_ptr + row, token)
    tl.store(logprobs_ptr + row, logit - top - tl.log(total))


def sample_head(
    hidden: torch.Tensor, head: torch.Tensor, draws: SamplingTensors, tile: int = TILE
) -> Sampled:
    """`hidden` is [rows, size] and `head` is [vocabulary, size]."""
    if not head.is_contiguous():
        raise ValueError("the head must be contiguous")
    logits = hidden.new_empty(len(hidden), len(head))
    rows = next((block for block in ROW_BLOCKS if block >= len(hidden)), ROW_BLOCKS[-1])
    return _sample(hidden.contiguous(), head, logits, draws, head.shape[1], tile, rows)


def sample_logits(logits: torch.Tensor, draws: SamplingTensors, tile: int = TILE) -> Sampled:
    """The same draw from logits that are already computed, [rows, vocabulary]."""
    logits = logits.contiguous()
    return _sample(logits, logits, logits, draws, 0, tile, ROW_BLOCKS[0])


def _sample(
    hidden: torch.Tensor,
    head: torch.Tensor,
    logits: torch.Tensor,
    draws: SamplingTensors,
    size: int,
    tile: int,
    row_block: int,
) -> Sampled:
    rows, vocabulary = logits.shape
    tile = min(tile, max(triton.next_power_of_2(vocabulary), 128))
    tiles, new = triton.cdiv(vocabulary, tile), logits.new_empty
    keys, figures = new(rows, tiles, dtype=torch.int64), new(rows, 3, tiles, dtype=torch.float32)
    summarise_tiles_kernel[(triton.cdiv(rows, row_block), tiles)](
        *(hidden, head, logits, *draws, keys, figures, rows),
        VOCAB=vocabulary,
        HIDDEN=size,
        TILE=tile,
        ROWS=row_block,
        num_warps=4 if row_block < 64 else 8,
        num_stages=4 if logits.element_size() == 2 else 2,
    )
    sampled = Sampled(new(rows, dtype=torch.int64), new(rows, dtype=torch.float32))
    join_tiles_kernel[(rows,)](
        *(logits, *draws, keys, figures, new(rows, tiles, dtype=torch.int32), *sampled),
        VOCAB=vocabulary,
        TILE=tile,
        PADDED_TILES=triton.next_power_of_2(tiles),
        num_warps=8,
    )
    return sampled


def sample_reference(logits: torch.Tensor, draws: SamplingTensors) -> Sampled:
    """`sample_logits` in PyTorch."""
    temperature, *cuts = draws.settings[draws.slots].double().T[..., None]
    scores = logits.double().masked_fill(logits.isnan(), -torch.inf)
    noise = gumbel_reference(draws.seeds[draws.slots], draws.positions, logits.shape[1])
    drawn = apply_top_k_top_p(scores / temperature, *cuts) + noise
    tokens = torch.where(temperature > 0, drawn, scores).argmax(-1)
    return Sampled(tokens, logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0])
