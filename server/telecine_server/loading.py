"""Loads the server's part of a model with its memory plan, and reports how the model runs."""

import logging
from contextlib import nullcontext

import torch

from telecine_server.config import Settings
from telecine_server.engine.base import Engine
from telecine_server.engine.select import check_max_model_len
from telecine_server.logs import progress
from telecine_server.memory.card import Card
from telecine_server.memory.plan import USEFUL_CONTEXT, MemoryPlan
from telecine_server.memory.startup import plan_or_refuse
from telecine_server.models.family import Family, ModelOptions
from telecine_server.models.load import has_fast_route, open_family, with_tower
from telecine_server.models.precision import dtype_name
from telecine_server.models.tower import TowerFamily

log = logging.getLogger(__name__)


def load_model(settings: Settings, device: torch.device) -> tuple[Family, MemoryPlan | None]:
    """Whatever can be refused from the settings alone is refused before the weights are fetched."""
    options = ModelOptions(
        settings.dtype,
        settings.revision,
        settings.trust_remote_code,
        settings.video_options,
        settings.image_options,
    )
    family = open_family(settings.model, device, options)
    check_max_model_len(family.context_length, settings)
    checkpoint, card = family.checkpoint, Card.current() if device.type == "cuda" else None
    is_fast = has_fast_route(checkpoint)
    memory = plan_or_refuse(card, checkpoint, settings, is_fast) if card else None
    checkpoint.fetch_weights()
    with progress("loading the vision tower") if is_fast else nullcontext():
        family = with_tower(family)
    if card and is_fast and not isinstance(family, TowerFamily):  # vLLM runs a quantised tower.
        memory = plan_or_refuse(card, checkpoint, settings, runs_tower=False)
    if memory:
        log.info("GPU memory: %s", memory)
    return family, memory


def report_model(family: Family, engine: Engine, settings: Settings) -> None:
    """vLLM would cast the weights and shorten the context with no word at its log level."""
    language, stored = family.precision.language, family.stored_dtype
    cast = f", cast from {dtype_name(stored)}" if stored and stored != language else ""
    log.info("the language model runs in %s%s", dtype_name(language), cast)
    tokens, most = engine.max_model_len, family.context_length or engine.max_model_len
    if tokens >= most or settings.max_model_len:
        log.info("the context holds %d tokens", tokens)
        return
    log.log(
        logging.WARNING if tokens < USEFUL_CONTEXT else logging.INFO,
        "the context holds %d tokens: memory is too small for the model's %d",
        tokens,
        most,
    )
