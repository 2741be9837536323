"""Min-p, top-k and top-p in PyTorch, with a plain sort. It imports no Triton."""

import torch


def apply_top_k_top_p(
    scores: torch.Tensor,
    top_k: torch.Tensor | float,
    top_p: torch.Tensor | float,
    min_p: torch.Tensor | float,
) -> torch.Tensor:
    """Set the dropped tokens to -inf. The cuts go in vLLM's order, and ties to the lowest id."""
    ranked, order = scores.sort(descending=True, stable=True)
    weights = (ranked - ranked[..., :1]).exp()
    dropped = (weights < min_p) | (torch.arange(scores.shape[-1], device=scores.device) >= top_k)
    weights = weights.masked_fill(dropped, 0)
    dropped |= weights.cumsum(-1) - weights >= top_p * weights.sum(-1, keepdim=True)
    return scores.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)
