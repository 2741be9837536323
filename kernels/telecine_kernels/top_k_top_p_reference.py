"""Min-p, top-k and top-p in PyTorch, with a plain sort. It imports no Triton."""

import torch


def apply_top_k_top_p(
    scores: torch.Tensor,
    top_k: torch.Tensor | float,
    top_p: torch.Tensor | float,
    min_p: torch.Tensor | float,
) -> torch.Tensor:
    """Sets the scores of the dropped tokens to -inf.

    The filters apply in vLLM's order: min-p, top-k, then top-p. A tie keeps the lowest id.
    """
    ranked, order = scores.sort(descending=True, stable=True)
    weights = (ranked - ranked[..., :1]).exp()
    dropped = (weights < min_p) | (torch.arange(scores.shape[-1], device=scores.device) >= top_k)
    weights = weights.masked_fill(dropped, 0)
    dropped |= weights.cumsum(-1) - weights >= top_p * weights.sum(-1, keepdim=True)
    return scores.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)
