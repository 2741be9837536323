"""Has vLLM's model take telecine's visual tokens, in place of running a tower of its own."""

from typing import Any

import torch

from telecine_server.engine.vllm.shared_tokens import FIELD, open_shared


def take_shared_tokens(model: Any, device: torch.device, config: Any) -> None:
    """The tokens stay in host memory, and only the slice that a step prefills goes to the GPU."""
    embed_input_ids, dtype = model.embed_input_ids, config.model_config.dtype

    def embed_multimodal(**fields: Any) -> list[torch.Tensor]:
        return [open_shared(handle) for handle in fields[FIELD]]

    def embed_moved(input_ids: Any, multimodal_embeddings: Any = None, **options: Any) -> Any:
        moved = [part.to(device).to(dtype) for part in multimodal_embeddings or ()]
        return embed_input_ids(input_ids, moved or multimodal_embeddings, **options)

    model.embed_multimodal, model.embed_input_ids = embed_multimodal, embed_moved
    _keep_deepstack(model, device, config)


def _keep_deepstack(model: Any, device: torch.device, config: Any) -> None:
    """vLLM's Qwen3-VL turns deepstack off when its own tower is not loaded."""
    vision = config.model_config.hf_config.vision_config
    if levels := len(getattr(vision, "deepstack_visual_indexes", None) or ()):
        shape = config.scheduler_config.max_num_batched_tokens, vision.out_hidden_size
        model.use_deepstack, model.deepstack_num_level = True, levels
        model.multiscale_dim = levels * vision.out_hidden_size
        model.deepstack_input_embeds = [
            torch.zeros(shape, device=device, dtype=config.model_config.dtype)
            for _ in range(levels)
        ]
        model.deepstack_input_embeds_num_tokens = 0
