"""Decides which route a model takes, and loads telecine's part of it."""

import logging
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoProcessor, AutoTokenizer
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from telecine_server.core import MediaKind
from telecine_server.errors import CannotStart, first_line
from telecine_server.models.adapter import (
    ChatTemplate,
    LayoutPlanner,
    ModelAdapter,
    TextChatTemplate,
)
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.config import ModelConfig, ModelOptions
from telecine_server.models.general import GeneralPlanner
from telecine_server.models.tower import TowerLoadError

log = logging.getLogger(__name__)

# By the model_type in config.json, the module whose `load` puts a model on the fast route.
FAST_ROUTE = {
    "internvl": "internvl",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_5": "qwen3_vl",
    "qwen3_5_moe": "qwen3_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen4_exp": "qwen3_vl",
    "smolvlm": "smolvlm",
}


def load_adapter(name: str, device: torch.device, options: ModelOptions) -> ModelAdapter:
    model = open_adapter(name, device, options)
    model.config.checkpoint.fetch_weights()
    return with_tower(model)


def has_fast_route(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type in FAST_ROUTE


def open_adapter(name: str, device: torch.device, options: ModelOptions) -> ModelAdapter:
    """Returns the model on the general or text route. This fetches no weights."""
    checkpoint = Checkpoint(name, options.revision, options.trust_remote_code)
    model_type = checkpoint.model_type
    if model_type not in CONFIG_MAPPING_NAMES and not options.trust_remote_code:
        raise CannotStart(
            f"{name} is a {model_type} model, which needs the checkpoint's own code. Look for a "
            "copy with -hf in its name, or give --trust-remote-code to run that code"
        )
    has_vision = (
        model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        or "vision_config" in checkpoint.config
    )
    with _refusing(checkpoint):
        config = ModelConfig.load(checkpoint, device, options)
        planner = _general_planner(config) if has_vision else _text_planner(config)
        if not planner.template.processor.chat_template:
            raise ValueError("it has no chat template, so it is not a model for conversations")
    return ModelAdapter(config, planner)


def with_tower(model: ModelAdapter) -> ModelAdapter:
    """Returns the same model on the fast route, if it has one. Fetch its weights first."""
    checkpoint = model.config.checkpoint
    if not has_fast_route(checkpoint):
        return model
    with _refusing(checkpoint):
        load = pkgutil.resolve_name(f"{__package__}.{FAST_ROUTE[checkpoint.model_type]}:load")
        try:
            fast: ModelAdapter = load(model.config, model.template.processor)
        except TowerLoadError as error:
            if not model.config.is_quantized:
                raise
            name = checkpoint.name
            log.warning("%s takes the general route, where vLLM runs its tower: %s", name, error)
            return model
    return fast


def _text_planner(config: ModelConfig) -> LayoutPlanner:
    tokenizer = AutoTokenizer.from_pretrained(
        config.checkpoint.folder, trust_remote_code=config.options.trust_remote_code
    )
    return LayoutPlanner(config, TextChatTemplate(tokenizer))


def _general_planner(config: ModelConfig) -> GeneralPlanner:
    processor = AutoProcessor.from_pretrained(
        config.checkpoint.folder, trust_remote_code=config.options.trust_remote_code
    )
    if not hasattr(processor, "image_processor"):
        raise ValueError("it has no image processor")
    _apply_options(processor, "image", config.options.image)
    _apply_options(processor, "video", config.options.video)
    modalities: set[MediaKind] = {"image"}
    if getattr(processor, "video_processor", None):
        modalities.add("video")
    return GeneralPlanner(config, ChatTemplate(processor), frozenset(modalities))


def _apply_options(processor: Any, kind: MediaKind, options: Mapping[str, Any]) -> None:
    """Replaces the image or video processor with one that has the user's settings."""
    if not options:
        return
    part: Any = getattr(processor, f"{kind}_processor", None)
    known = {*part.valid_kwargs.__annotations__, *part.to_dict()} if part else set()
    if unknown := options.keys() - known:
        raise CannotStart(f"the model's {kind} processor has no setting {min(unknown)!r}")
    setattr(processor, f"{kind}_processor", type(part).from_dict(part.to_dict() | dict(options)))


@contextmanager
def _refusing(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, ImportError, TowerLoadError) as error:
        raise CannotStart(
            f"{checkpoint.name} is a {checkpoint.model_type} model, and cannot be served: "
            f"{first_line(error)}"
        ) from error
