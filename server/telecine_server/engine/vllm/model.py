"""The subclass of vLLM's model that takes telecine's visual tokens in place of running a tower."""

from collections.abc import Sequence
from typing import Any

import torch

from telecine_server.device import upload_aside
from telecine_server.engine.vllm import internals
from telecine_server.engine.vllm.shared_tokens import HANDLE_FIELD, open_shared


class SharedTokensMixin:
    """Makes any of vLLM's multimodal models read its visual tokens from shared memory.

    The tokens stay in host memory, and only the slice that a step prefills goes to the GPU.
    """

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self._embedding_dtype = vllm_config.model_config.dtype
        internals.enable_deepstack(self, vllm_config)

    def embed_multimodal(self, **fields: Any) -> list[torch.Tensor]:
        return [open_shared(handle) for handle in fields[HANDLE_FIELD]]

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: Sequence[Any]
    ) -> tuple[torch.Tensor, int]:
        """vLLM spaces a video's frames evenly. A layout's `time_positions` take their place."""
        positions, delta = super().get_mrope_input_positions(input_tokens, mm_features)  # type: ignore[misc]
        for feature in mm_features:
            if feature.data and "time_positions" in feature.data:
                times, place = feature.data["time_positions"].data, feature.mm_position
                video = positions[0, place.offset : place.offset + place.length]
                video[:] = video[0] + times.repeat_interleave(place.length // len(times))
        return positions, delta

    def embed_input_ids(
        self,
        input_ids: torch.Tensor,
        multimodal_embeddings: Sequence[torch.Tensor] | None = None,
        **options: Any,
    ) -> Any:
        if multimodal_embeddings:
            # The copy comes first, so that the device does any conversion.
            multimodal_embeddings = [
                upload_aside(part, input_ids.device).to(self._embedding_dtype)
                for part in multimodal_embeddings
            ]
        return super().embed_input_ids(input_ids, multimodal_embeddings, **options)  # type: ignore[misc]


def with_shared_tokens(model_class: type) -> type:
    """Returns the subclass. It keeps the name, by which vLLM recognises some models."""
    return type(model_class.__name__, (SharedTokensMixin, model_class), {"__module__": __name__})
