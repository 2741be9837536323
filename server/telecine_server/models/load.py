"""Decides which route a model takes, and loads telecine's part of it."""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager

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
    family = open_family(name, device, options)
    family.checkpoint.fetch_weights()
    return with_tower(family)


def has_fast_route(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type in FAMILIES


def open_family(name: str, device: torch.device, options: ModelOptions) -> Family:
    """The model on the general or text route. This reads its settings, and fetches no weights."""
    checkpoint = Checkpoint(name, options.revision, options.trust_remote_code)
    kind = checkpoint.model_type
    if kind not in CONFIG_MAPPING_NAMES and not options.trust_remote_code:
        raise CannotStart(
            f"{name} is a {kind} model, which needs the checkpoint's own code. Look for a copy "
            "with -hf in its name, or give --trust-remote-code to run that code"
        )
    sees = (
        kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or "vision_config" in checkpoint.config
    )
    with _refusing(checkpoint):
        return (General if sees else Family)(checkpoint, device, options)


def with_tower(plain: Family) -> Family:
    """The same model on the fast route, if it has one. Its weights must be fetched first."""
    checkpoint = plain.checkpoint
    if not has_fast_route(checkpoint):
        return plain
    with _refusing(checkpoint):
        path = f"{__package__}.{FAMILIES[checkpoint.model_type]}"
        family: type[Family] = pkgutil.resolve_name(path)
        try:
            return family(checkpoint, plain.device, plain.options)
        except TowerDoesNotLoad as error:
            if not hasattr(plain.config, "quantization_config"):
                raise
            name = checkpoint.name
            log.warning("%s takes the general route, where vLLM runs its tower: %s", name, error)
            return plain


@contextmanager
def _refusing(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, ImportError, TowerDoesNotLoad) as error:
        raise CannotStart(
            f"{checkpoint.name} is a {checkpoint.model_type} model, and cannot be served: "
            f"{first_line(error)}"
        ) from error
