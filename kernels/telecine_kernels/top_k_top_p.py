"""Exact min-p, top-k and top-p sampling from one row of logits, with no sort.

Every token has a unique `rank_key`, so each filter keeps the tokens whose key is at or above some
threshold. The filters apply in vLLM's order, and each can only raise the threshold:

1. Min-p's threshold follows directly from the largest logit.
2. Top-k bisects for the highest threshold that keeps k tokens. It starts from the k-th best of the
   tiles' best keys, so top-k 20 reads 20 tiles however large the vocabulary is.
3. Top-p bisects for the highest threshold that keeps that share of the remaining probability.

Gumbel-max then picks among the tokens that are left. A tile whose best key is under the threshold
is never read. The threshold never passes the best key, so at least one token is always left.

The functions share `row`, a tuple of the pointer to the row's logits, the pointer to a scratch list
of tile numbers, each tile's best key, the largest logit, and the temperature.
"""

import triton
import triton.language as tl

from telecine_kernels.numerics import LAST_ID, MAX_KEY, MIN_KEY, gumbel, rank_key, token_of

_LOGITS_PER_LOAD = tl.constexpr(4096)


@triton.jit  # type: ignore[untyped-decorator]
def sample_top_k_top_p(
    row: tl.tuple,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the id of the sampled token."""
    tile_keys, max_logit, temperature = row[2:]
    best = tl.max(tile_keys)
    threshold = tl.minimum(rank_key(max_logit + temperature * tl.log(min_p), LAST_ID), best)
    if top_k < VOCAB:
        threshold = _kth_tile_key(tile_keys, threshold, top_k)
        threshold = _bisect(row, threshold, top_k, False, VOCAB, TILE)
    if top_p < 1:
        mass = _split_tiles(row, _list_tiles(row, threshold), threshold, True, VOCAB, TILE)[0]
        # The tokens under this logit together weigh less than top-p drops, so skip them.
        negligible = max_logit + temperature * tl.log((1 - top_p) * mass / VOCAB)
        threshold = tl.minimum(tl.maximum(threshold, rank_key(negligible, LAST_ID)), best)
        threshold = _bisect(row, threshold, top_p * mass, True, VOCAB, TILE)

    count = _list_tiles(row, threshold)
    winner = rank_key(tl.full((), float("-inf"), tl.float32), token_of(best))
    for start in range(0, count, _LOGITS_PER_LOAD // TILE):
        logits, tokens, keys = _load_tiles(row, start, count, VOCAB, TILE)
        scores = logits / temperature + gumbel(seed, position, tokens)
        kept = (keys >= threshold) & (logits > float("-inf"))
        winner = tl.maximum(winner, tl.max(tl.where(kept, rank_key(scores, tokens), MIN_KEY)))
    return token_of(winner)


@triton.jit  # type: ignore[untyped-decorator]
def _kth_tile_key(tile_keys: tl.tensor, low: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Returns the k-th best of the tiles' keys, or `low` if that is higher."""
    high = tl.max(tile_keys)
    while low < high:
        middle = high - (high - low) // 2
        count, above, below = _split(tile_keys, 1.0, middle)
        low = tl.where(count >= top_k, above, low)
        high = tl.where(count >= top_k, high, below)
    return low


@triton.jit  # type: ignore[untyped-decorator]
def _bisect(
    row: tl.tuple,
    low: tl.tensor,
    goal: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the highest threshold, from `low` up, that keeps `goal` tokens or that much mass.

    Each step moves a bound to a real token's key. The number of steps therefore grows with the log
    of the number of candidates, and not with the 56 bits of a key.
    """
    count, high = _list_tiles(row, low), tl.max(row[2])
    while low < high:
        middle = high - (high - low) // 2
        kept, above, below = _split_tiles(row, count, middle, BY_MASS, VOCAB, TILE)
        low = tl.where(kept >= goal, above, low)
        high = tl.where(kept >= goal, high, below)
    return low


@triton.jit  # type: ignore[untyped-decorator]
def _split_tiles(
    row: tl.tuple,
    count: tl.tensor,
    threshold: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Applies `_split` to the tokens of the first `count` tiles in the scratch list."""
    max_logit, temperature = row[3:]
    kept = tl.zeros((), tl.float32)
    above, below = tl.full((), MAX_KEY, tl.int64), tl.full((), MIN_KEY, tl.int64)
    for start in range(0, count, _LOGITS_PER_LOAD // TILE):
        logits, _tokens, keys = _load_tiles(row, start, count, VOCAB, TILE)
        weights = tl.exp((logits - max_logit) / temperature) if BY_MASS else 1.0
        part_kept, part_above, part_below = _split(keys, weights, threshold)
        kept += part_kept
        above = tl.minimum(above, part_above)
        below = tl.maximum(below, part_below)
    return kept, above, below


@triton.jit  # type: ignore[untyped-decorator]
def _split(keys: tl.tensor, weights: tl.tensor, threshold: tl.tensor) -> tl.tuple:
    """Returns the weight at or above the threshold, and the nearest key on each side of it."""
    kept = keys >= threshold
    return (
        tl.sum(tl.where(kept, weights, 0.0)),
        tl.min(tl.where(kept, keys, MAX_KEY)),
        tl.max(tl.where(kept, MIN_KEY, keys)),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _list_tiles(row: tl.tuple, threshold: tl.tensor) -> tl.tensor:
    """Writes the tiles that reach the threshold to the scratch list, and returns their number."""
    list_ptr, tile_keys = row[1:3]
    reach = (tile_keys >= threshold).to(tl.int32)
    tl.debug_barrier()  # Other threads may still be reading the previous list.
    tl.store(list_ptr + tl.cumsum(reach) - 1, tl.arange(0, tile_keys.shape[0]), mask=reach > 0)
    tl.debug_barrier()  # A thread reads entries that other threads wrote.
    return tl.sum(reach)


@triton.jit  # type: ignore[untyped-decorator]
def _load_tiles(
    row: tl.tuple, start: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Returns the logits, ids and keys of the next listed tiles. Padding and NaN become -inf."""
    logits_ptr, list_ptr = row[:2]
    entries = start + tl.arange(0, _LOGITS_PER_LOAD // TILE)
    tiles = tl.load(list_ptr + entries, mask=entries < count, other=0)
    tokens = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    real = (entries < count)[:, None] & (tokens < VOCAB)
    logits = tl.load(logits_ptr + tokens, mask=real).to(tl.float32)
    logits = tl.where(real & (logits == logits), logits, float("-inf"))
    return logits, tokens, tl.where(real, rank_key(logits, tokens), MIN_KEY)
