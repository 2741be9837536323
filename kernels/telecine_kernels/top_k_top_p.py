"""Min-p, top-k and top-p over one row of logits, with no sort.

Each cut keeps the tokens whose rank key is at or above a floor, which bisection finds. A tile whose
best key is under the floor is never read. The k-th best of the tiles' keys is a floor for top-k to
start from, so top-k 20 reads 20 tiles, however large the vocabulary.

`row` is (logits, scratch list of tiles, each tile's best key, top logit, temperature).
"""

import triton
import triton.language as tl

from telecine_kernels.numerics import ABOVE_ALL, BELOW_ALL, LAST_ID, gumbel, rank_key, token_of

_READ_AT_ONCE = tl.constexpr(4096)  # Logits.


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
    tile_keys, top, temperature = row[2:]
    best = tl.max(tile_keys)
    floor = tl.minimum(rank_key(top + temperature * tl.log(min_p), LAST_ID), best)
    if top_k < VOCAB:
        floor = _tile_floor(tile_keys, floor, top_k)
        floor = _raise_floor(row, floor, top_k, False, VOCAB, TILE)
    if top_p < 1:
        mass = _survey(row, _list_tiles(row, floor), floor, True, VOCAB, TILE)[0]
        # All the tokens under this together weigh less than top-p drops.
        negligible = top + temperature * tl.log((1 - top_p) * mass / VOCAB)
        floor = tl.minimum(tl.maximum(floor, rank_key(negligible, LAST_ID)), best)
        floor = _raise_floor(row, floor, top_p * mass, True, VOCAB, TILE)

    count = _list_tiles(row, floor)
    winner = rank_key(tl.full((), float("-inf"), tl.float32), token_of(best))
    for start in range(0, count, _READ_AT_ONCE // TILE):
        logits, tokens, keys = _read(row, start, count, VOCAB, TILE)
        scores = logits / temperature + gumbel(seed, position, tokens)
        kept = (keys >= floor) & (logits > float("-inf"))
        winner = tl.maximum(winner, tl.max(tl.where(kept, rank_key(scores, tokens), BELOW_ALL)))
    return token_of(winner)


@triton.jit  # type: ignore[untyped-decorator]
def _tile_floor(tile_keys: tl.tensor, low: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """The k-th best of the tiles' keys, unless `low` is higher."""
    high = tl.max(tile_keys)
    while low < high:
        middle = high - (high - low) // 2
        count, above, below = _split(tile_keys, 1.0, middle)
        low, high = tl.where(count >= top_k, above, low), tl.where(count >= top_k, high, below)
    return low


@triton.jit  # type: ignore[untyped-decorator]
def _raise_floor(
    row: tl.tuple,
    low: tl.tensor,
    goal: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `low` up, that keeps `goal` tokens or that much probability.

    Each bound snaps to a real key, so the steps go with the log of the number of candidates.
    """
    count, high = _list_tiles(row, low), tl.max(row[2])
    while low < high:
        middle = high - (high - low) // 2
        kept, above, below = _survey(row, count, middle, BY_MASS, VOCAB, TILE)
        low, high = tl.where(kept >= goal, above, low), tl.where(kept >= goal, high, below)
    return low


@triton.jit  # type: ignore[untyped-decorator]
def _survey(
    row: tl.tuple,
    count: tl.tensor,
    floor: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`_split` over the listed tiles."""
    top, temperature = row[3:]
    kept = tl.zeros((), tl.float32)
    above, below = tl.full((), ABOVE_ALL, tl.int64), tl.full((), BELOW_ALL, tl.int64)
    for start in range(0, count, _READ_AT_ONCE // TILE):
        logits, _tokens, keys = _read(row, start, count, VOCAB, TILE)
        weights = tl.exp((logits - top) / temperature) if BY_MASS else 1.0
        part = _split(keys, weights, floor)
        kept, above, below = kept + part[0], tl.minimum(above, part[1]), tl.maximum(below, part[2])
    return kept, above, below


@triton.jit  # type: ignore[untyped-decorator]
def _split(keys: tl.tensor, weights: tl.tensor, floor: tl.tensor) -> tl.tuple:
    """The weight at or above the floor, and the nearest key on each side of it."""
    kept = keys >= floor
    return (
        tl.sum(tl.where(kept, weights, 0.0)),
        tl.min(tl.where(kept, keys, ABOVE_ALL)),
        tl.max(tl.where(kept, BELOW_ALL, keys)),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _list_tiles(row: tl.tuple, floor: tl.tensor) -> tl.tensor:
    """Write down which tiles reach the floor, and return how many do."""
    list_ptr, tile_keys = row[1:3]
    reach = (tile_keys >= floor).to(tl.int32)
    tl.debug_barrier()  # Other threads may still be reading the last list.
    tl.store(list_ptr + tl.cumsum(reach) - 1, tl.arange(0, tile_keys.shape[0]), mask=reach > 0)
    tl.debug_barrier()
    return tl.sum(reach)


@triton.jit  # type: ignore[untyped-decorator]
def _read(
    row: tl.tuple, start: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    logits_ptr, list_ptr = row[:2]
    places = start + tl.arange(0, _READ_AT_ONCE // TILE)
    tiles = tl.load(list_ptr + places, mask=places < count, other=0)
    tokens = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    real = (places < count)[:, None] & (tokens < VOCAB)
    logits = tl.load(logits_ptr + tokens, mask=real).to(tl.float32)
    logits = tl.where(real & (logits == logits), logits, float("-inf"))
    return logits, tokens, tl.where(real, rank_key(logits, tokens), BELOW_ALL)
