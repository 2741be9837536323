"""Loads a vision tower's weights, and reads none of the language model's."""

from typing import Any

from torch import nn

from telecine_server.models.attention import choose_attention
from telecine_server.models.checkpoint import digest
from telecine_server.models.config import ModelConfig

_NOT_SETTINGS = "_name_or_path", "transformers_version", "dtype"


class TowerLoadError(Exception):
    """The tower's weights are not the plain ones that its config describes, as when quantised."""


def load_tower(
    module: nn.Module, config: ModelConfig, processor: Any, num_heads: int, *settings: Any
) -> str:
    """Fills each child of `module` from the weights of that name, and returns the tower's digest.

    `settings` is whatever decides the embeddings besides the vision config and the processors.
    """
    checkpoint, dtype = config.checkpoint, config.precision.vision
    for name, child in module.named_children():
        weights = checkpoint.weights(f"model.{name}.") or checkpoint.weights(f"{name}.")
        try:
            # Only weights are cast: rotary frequencies must stay in float32.
            child.load_state_dict({k: v.to(dtype) for k, v in weights.items()}, assign=True)
        except RuntimeError as error:
            raise TowerLoadError(f"its {name} weights do not fit its config") from error
    vision = config.hf_config.vision_config
    described = [
        {name: value for name, value in part.to_dict().items() if name not in _NOT_SETTINGS}
        for part in (vision, processor.image_processor, processor.video_processor)
    ]
    tower_digest = digest([described, *settings], module.state_dict())
    module.eval().to(config.device)
    attention = choose_attention(config.device, dtype, vision.hidden_size // num_heads)
    for child in module.modules():
        if child_config := getattr(child, "config", None):
            child_config._attn_implementation = attention
    return tower_digest
