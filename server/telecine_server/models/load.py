"""Decides which route a model takes, and loads telecine's part of it."""

import logging
import pkgutil

import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from telecine_server.errors import CannotStart, first_line
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.family import Family, ModelOptions
from telecine_server.models.general import General
from telecine_server.models.tower import TowerDoesNotLoad

log = logging.getLogger(__name__)

# The fast path, by the model_type in config.json.
FAMILIES = {
    "internvl": "internvl:InternVL",
    "qwen2_5_vl": "qwen2_5_vl:Qwen25VL",
    "qwen3_5": "qwen3_vl:Qwen3VL",
    "qwen3_5_moe": "qwen3_vl:Qwen3VL",
    "qwen3_vl": "qwen3_vl:Qwen3VL",
    "qwen3_vl_moe": "qwen3_vl:Qwen3VL",
    "qwen4_exp": "qwen3_vl:Qwen3VL",
    "smolvlm": "smolvlm:SmolVLM",
}


def load_family(name: str, device: torch.device, options: ModelOptions) -> Family:
    checkpoint = Checkpoint(name, options.revision, options.trust_remote_code)
    kind = checkpoint.model_type
    if kind not in CONFIG_MAPPING_NAMES and not options.trust_remote_code:
        raise CannotStart(
            f"{name} is a {kind} model, which needs the checkpoint's own code. Look for a copy "
            "with -hf in its name, or give --trust-remote-code to run that code"
        )
    try:
        # This reads only settings, so a model that cannot be served is refused before its download.
        sees = (
            kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
            or "vision_config" in checkpoint.config
        )
        plain = (General if sees else Family)(checkpoint, device, options)
        checkpoint.fetch_weights()
        if kind not in FAMILIES:
            return plain
        family: type[Family] = pkgutil.resolve_name(f"{__package__}.{FAMILIES[kind]}")
        try:
            return family(checkpoint, device, options)
        except TowerDoesNotLoad as error:
            if not hasattr(plain.config, "quantization_config"):
                raise
            log.warning("%s takes the general route, where vLLM runs its tower: %s", name, error)
            return plain
    except (OSError, ValueError, TypeError, ImportError, TowerDoesNotLoad) as error:
        raise CannotStart(
            f"{name} is a {kind} model, and cannot be served: {first_line(error)}"
        ) from error
