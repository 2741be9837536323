"""Finds a model's LM head, and proves telecine's kernels on it."""

from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from telecine_kernels.choice_head import MAX_TOKENS, choice_head, choice_head_reference
from telecine_kernels.sampling import (
    ROW_BLOCKS,
    SamplingTensors,
    sample_head,
    sample_logits,
    sample_reference,
)


def verify_lm_head(model: Any, vocabulary: int) -> torch.Tensor:
    """The head's weight. Raises unless the kernels give the model's own results with it.

    This also compiles each form of each kernel, before any request needs it.
    """
    layers = {name.rpartition(".")[2]: module for name, module in model.named_modules()}
    layer = layers.get("lm_head") or layers["embed_tokens"]
    if not isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
        raise ValueError("the LM head is quantised")
    head: torch.Tensor = layer.weight.data[:vocabulary]
    random = torch.Generator().manual_seed(0)
    hidden = torch.randn(ROW_BLOCKS[-1], head.shape[1], generator=random).to(head)
    # Logits of about 20, which is large enough for a soft cap to show.
    hidden *= 20 / (hidden[:1] @ head.T).abs().max()
    logits = model.compute_logits(hidden)
    # Summing in another order can move a logit to the next value that the dtype holds.
    tolerance = 4 * torch.finfo(head.dtype).eps * float(logits.abs().max()) + 1e-3
    if logits.dtype != head.dtype or (logits - hidden @ head.T).abs().max() > tolerance:
        raise ValueError("the LM head has a bias, a soft cap, a scale or a dtype of its own")
    _check_choices(hidden[:2], head, tolerance)
    _check_draws(hidden, head, logits, tolerance)
    return head


def _check_choices(hidden: torch.Tensor, head: torch.Tensor, tolerance: float) -> None:
    allowed = torch.arange(2 * MAX_TOKENS).view(2, -1) * 37 % len(head)
    slots, counts = torch.tensor([1, 0]), torch.tensor([8, MAX_TOKENS])
    tables = [table.to(head.device, torch.int32) for table in (slots, allowed, counts)]
    ours, theirs = choice_head(hidden, head, *tables), choice_head_reference(hidden, head, *tables)
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, rtol=0, atol=tolerance)


def _check_draws(
    hidden: torch.Tensor, head: torch.Tensor, logits: torch.Tensor, tolerance: float
) -> None:
    def draws(rows: int) -> SamplingTensors:
        settings = torch.tensor([[0, torch.inf, 1, 0], [2, torch.inf, 1, 0], [2, 20, 0.9, 0.01]])
        numbers = torch.arange(rows)
        tables = (numbers % 3).int(), numbers, settings, torch.arange(3)
        return SamplingTensors(*(table.to(head.device) for table in tables))

    ours, theirs = sample_logits(logits[:3], draws(3)), sample_reference(logits[:3], draws(3))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    # The interpreter compiles nothing, and is slow.
    for rows in ROW_BLOCKS if head.is_cuda else [3]:
        ours = sample_head(hidden[:rows], head, draws(rows))
        expected = logits[:rows].float().log_softmax(-1).gather(1, ours.tokens[:, None])[:, 0]
        torch.testing.assert_close(ours.logprobs, expected, rtol=0, atol=tolerance)
        same = ours.tokens == sample_reference(logits[:rows], draws(rows)).tokens
        if same.float().mean() < 0.6:  # Rounding can decide a close draw.
            raise ValueError("the fused head draws other tokens than its reference")
