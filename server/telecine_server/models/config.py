"""A checkpoint's own settings, and the options that it is served with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoConfig

from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.precision import Precision, choose_precision, configured_dtype


@dataclass(frozen=True)
class ModelOptions:
    dtype: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    # Settings of the model's own processors, to use in place of the checkpoint's.
    video: Mapping[str, Any] = field(default_factory=dict)
    image: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ModelConfig:
    """Which model is served, where, and in which number formats."""

    checkpoint: Checkpoint
    device: torch.device
    options: ModelOptions
    hf_config: Any
    stored_dtype: torch.dtype | None
    precision: Precision
    context_length: int | None

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, device: torch.device, options: ModelOptions
    ) -> "ModelConfig":
        hf_config = AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=options.trust_remote_code
        )
        stored = configured_dtype(hf_config)
        if not stored and options.dtype == "auto":
            stored = checkpoint.weights_dtype()
        precision = choose_precision(options.dtype, stored, device, checkpoint.model_type)
        context_length = getattr(hf_config.get_text_config(), "max_position_embeddings", None)
        return cls(checkpoint, device, options, hf_config, stored, precision, context_length)

    @property
    def is_quantized(self) -> bool:
        return hasattr(self.hf_config, "quantization_config")

    @property
    def has_integer_activations(self) -> bool:
        """Whether compressed-tensors quantises some layer's input to integers, as in W8A8."""
        settings = getattr(self.hf_config, "quantization_config", None) or {}
        groups = (settings.get("config_groups") or {}).values()
        return any((each.get("input_activations") or {}).get("type") == "int" for each in groups)
