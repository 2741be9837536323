"""The start-up check of telecine's sampling kernels against a model's own LM head."""

from collections.abc import Callable

import torch

from telecine_kernels.choice_head import MAX_TOKENS, choice_head, choice_head_reference
from telecine_kernels.sampling import (
    ROW_BLOCKS,
    SamplingTensors,
    sample_head,
    sample_logits,
    sample_reference,
)

# Temperature, top-k, top-p and min-p: a greedy row, a plain sample, and a filtered one.
_SETTINGS = [[0, torch.inf, 1, 0], [2, torch.inf, 1, 0], [2, 20, 0.9, 0.01]]


def verify_lm_head(
    head: torch.Tensor, compute_logits: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Raises unless the kernels, given the weight `head`, agree with the model's `compute_logits`.

    This also compiles each form of each kernel, before any request needs it.
    """
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(ROW_BLOCKS[-1], head.shape[1], generator=generator).to(head)
    # Logits of about 20 are large enough for a soft cap to show.
    hidden *= 20 / (hidden[:1] @ head.T).abs().max()
    logits = compute_logits(hidden)
    # Summing in another order can move a logit to the next value that the dtype holds.
    tolerance = 4 * torch.finfo(head.dtype).eps * float(logits.abs().max()) + 1e-3
    if logits.dtype != head.dtype or (logits - hidden @ head.T).abs().max() > tolerance:
        raise ValueError("the LM head has a bias, a soft cap, a scale or a dtype of its own")
    _verify_choice_head(hidden[:2], head, tolerance)
    _verify_sampling(hidden, head, logits, tolerance)


def _verify_choice_head(hidden: torch.Tensor, head: torch.Tensor, tolerance: float) -> None:
    slots = torch.tensor([1, 0])
    allowed = torch.arange(2 * MAX_TOKENS).view(2, -1) * 37 % len(head)
    counts = torch.tensor([8, MAX_TOKENS])
    tables = [table.to(head.device, torch.int32) for table in (slots, allowed, counts)]
    actual = choice_head(hidden, head, *tables)
    expected = choice_head_reference(hidden, head, *tables)
    torch.testing.assert_close(actual.logprobs, expected.logprobs, rtol=0, atol=tolerance)


def _verify_sampling(
    hidden: torch.Tensor, head: torch.Tensor, logits: torch.Tensor, tolerance: float
) -> None:
    few = len(_SETTINGS)
    sampling = _sampling_tensors(few, head.device)
    actual = sample_logits(logits[:few], sampling)
    torch.testing.assert_close(actual, sample_reference(logits[:few], sampling), rtol=0, atol=1e-3)
    # The interpreter is slow and compiles nothing, so one small batch is enough there.
    for rows in ROW_BLOCKS if head.is_cuda else [few]:
        sampling = _sampling_tensors(rows, head.device)
        actual = sample_head(hidden[:rows], head, sampling)
        expected = logits[:rows].float().log_softmax(-1).gather(1, actual.tokens[:, None])[:, 0]
        torch.testing.assert_close(actual.logprobs, expected, rtol=0, atol=tolerance)
        same = actual.tokens == sample_reference(logits[:rows], sampling).tokens
        if same.float().mean() < 0.6:  # Rounding can decide between two close tokens.
            raise ValueError("the fused head draws other tokens than its reference")


def _sampling_tensors(rows: int, device: torch.device) -> SamplingTensors:
    positions = torch.arange(rows, device=device)
    return SamplingTensors(
        slots=(positions % len(_SETTINGS)).int(),
        positions=positions,
        settings=torch.tensor(_SETTINGS, device=device),
        seeds=torch.arange(len(_SETTINGS), device=device),
    )
