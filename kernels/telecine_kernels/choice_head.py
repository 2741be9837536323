"""The LM head and softmax for a few allowed tokens, reading only their rows of the head.

One program serves one row of the batch. It gathers the allowed tokens' rows of the head, a block of
the hidden size at a time, multiplies them by the hidden state, and normalises over those tokens.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from telecine_kernels.numerics import round_to

# Fixed sizes keep this to one compiled kernel for each model, so that no request waits for another.
MAX_TOKENS = 128
TILE = {"MAX_TOKENS": MAX_TOKENS, "BLOCK_HIDDEN": 128}
NUM_WARPS = 8


class ChoiceScores(NamedTuple):
    """Each row's likeliest token in column 0, and then its allowed tokens, padded with -inf."""

    token_ids: torch.Tensor  # [rows, 1 + MAX_TOKENS], int64
    logprobs: torch.Tensor  # [rows, 1 + MAX_TOKENS], float32, normalised over the allowed tokens


# The tables are vLLM's. Triton would otherwise compile again for a new alignment or width.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["allowed_stride", "allowed_width"],
    do_not_specialize_on_alignment=["slots_ptr", "allowed_ptr", "counts_ptr"],
)
def choice_head_kernel(
    hidden_ptr: tl.tensor,
    head_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    allowed_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    out_ids_ptr: tl.tensor,
    out_logprobs_ptr: tl.tensor,
    allowed_stride: tl.tensor,
    allowed_width: tl.tensor,
    HIDDEN: tl.constexpr,
    MAX_TOKENS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    # Offsets are 64-bit: a 250,000 x 16,384 head has more elements than int32 can count.
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    column = tl.arange(0, MAX_TOKENS)
    used = column < tl.minimum(tl.load(counts_ptr + slot), allowed_width)
    ids = tl.load(allowed_ptr + slot * allowed_stride + column, mask=used, other=0).to(tl.int64)

    products = tl.zeros((MAX_TOKENS, BLOCK_HIDDEN), tl.float32)
    for start in range(0, HIDDEN, BLOCK_HIDDEN):
        k = start + tl.arange(0, BLOCK_HIDDEN)
        state = tl.load(hidden_ptr + row * HIDDEN + k, mask=k < HIDDEN, other=0.0)
        weights = tl.load(
            head_ptr + ids[:, None] * HIDDEN + k[None, :],
            mask=used[:, None] & (k < HIDDEN)[None, :],
            other=0.0,
        )
        products += weights.to(tl.float32) * state.to(tl.float32)[None, :]
    logits = round_to(tl.sum(products, axis=1), head_ptr.dtype.element_ty)
    logits = tl.where(used, logits, float("-inf"))
    highest = tl.max(logits, axis=0)
    log_sum_exp = tl.log(tl.sum(tl.exp(logits - highest), axis=0))
    # Ties go to the lowest id. Under NaN every token qualifies, so the id is still a real one.
    best = tl.min(tl.where(used & ~(logits < highest), ids, 2**31 - 1), axis=0)

    out = row * (1 + MAX_TOKENS)
    tl.store(out_ids_ptr + out, best)
    tl.store(out_logprobs_ptr + out, -log_sum_exp)
    tl.store(out_ids_ptr + out + 1 + column, ids)
    tl.store(out_logprobs_ptr + out + 1 + column, logits - highest - log_sum_exp)


def choice_head(
    hidden: torch.Tensor,
    head: torch.Tensor,
    slots: torch.Tensor,
    allowed: torch.Tensor,
    counts: torch.Tensor,
) -> ChoiceScores:
    """Scores, for row i of `hidden`, the first `counts[slots[i]]` tokens of `allowed[slots[i]]`.

    `hidden` is [rows, size], `head` is [vocabulary, size] and `allowed` is [slots, any width].
    Each count in use must be from 1 to MAX_TOKENS.
    """
    if allowed.stride(1) != 1 or not head.is_contiguous():
        raise ValueError("the head and each row of allowed tokens must be contiguous")
    shape = (len(hidden), 1 + MAX_TOKENS)
    scores = ChoiceScores(
        hidden.new_empty(shape, dtype=torch.int64), hidden.new_empty(shape, dtype=torch.float32)
    )
    choice_head_kernel[(len(hidden),)](
        hidden.contiguous(),
        head,
        slots,
        allowed,
        counts,
        *scores,
        allowed_stride=allowed.stride(0),
        allowed_width=allowed.shape[1],
        HIDDEN=hidden.shape[1],
        num_warps=NUM_WARPS,
        **TILE,
    )
    return scores


def choice_head_reference(
    hidden: torch.Tensor,
    head: torch.Tensor,
    slots: torch.Tensor,
    allowed: torch.Tensor,
    counts: torch.Tensor,
) -> ChoiceScores:
    """Computes `choice_head` in PyTorch."""
    allowed = allowed[:, :MAX_TOKENS]
    allowed = torch.nn.functional.pad(allowed, (0, MAX_TOKENS - allowed.shape[1]))
    used = torch.arange(MAX_TOKENS, device=hidden.device) < counts[slots, None]
    ids = allowed[slots].long() * used
    logits = (head[ids].float() * hidden.float()[:, None]).sum(-1).to(head.dtype).float()
    logprobs = logits.masked_fill(~used, -torch.inf).log_softmax(-1)
    highest = logprobs.amax(-1, keepdim=True)
    best = ids.masked_fill(logprobs < highest, len(head)).amin(-1, keepdim=True)
    return ChoiceScores(torch.cat([best, ids], 1), torch.cat([highest, logprobs], 1))
