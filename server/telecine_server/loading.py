"""Loads the server's part of a model with its memory plan, and reports how the model runs."""

import logging
from dataclasses import replace

import torch

from telecine_server.config import ServerConfig
from telecine_server.engine.base import Engine
from telecine_server.engine.select import check_max_model_len, engine_name
from telecine_server.logs import progress
from telecine_server.memory.card import Card
from telecine_server.memory.plan import USEFUL_CONTEXT, MemoryPlan
from telecine_server.memory.startup import plan_or_refuse
from telecine_server.models.adapter import ModelAdapter
from telecine_server.models.config import ModelOptions
from telecine_server.models.precision import dtype_name
from telecine_server.models.registry import has_fast_route, open_adapter, with_tower

log = logging.getLogger(__name__)


def load_model(
    config: ServerConfig, device: torch.device
) -> tuple[ModelAdapter, MemoryPlan | None]:
    """Refuses whatever can be refused from the settings alone before it fetches the weights."""
    options = ModelOptions(
        config.dtype,
        config.revision,
        config.trust_remote_code,
        config.video_options,
        config.image_options,
    )
    model = open_adapter(config.model, device, options)
    check_max_model_len(model.config.context_length, config)
    checkpoint = model.config.checkpoint
    card = Card.current() if device.type == "cuda" else None
    if engine_name(config.engine) == "vllm":
        # vLLM takes tokens from host memory, so a copy on the GPU would save nothing.
        config = replace(config, device_cache_bytes=0)
    is_fast = has_fast_route(checkpoint)
    memory = plan_or_refuse(card, checkpoint, config, is_fast) if card else None
    checkpoint.fetch_weights()
    if is_fast:
        with progress("loading the vision tower"):
            model = with_tower(model)
        if card and not model.tower:  # The tower is quantised, so vLLM runs it.
            memory = plan_or_refuse(card, checkpoint, config, runs_tower=False)
    if memory:
        log.info("GPU memory: %s", memory)
    return model, memory


def report_model(model: ModelAdapter, engine: Engine, config: ServerConfig) -> None:
    """Logs the dtype and the context, which vLLM may change with no word at its log level."""
    stored = model.config.stored_dtype
    cast = f", cast from {dtype_name(stored)}" if stored and stored != engine.dtype else ""
    log.info("the language model runs in %s%s", dtype_name(engine.dtype), cast)
    tokens, most = engine.max_model_len, model.config.context_length or engine.max_model_len
    if tokens >= most or config.max_model_len:
        log.info("the context holds %d tokens", tokens)
        return
    log.log(
        logging.WARNING if tokens < USEFUL_CONTEXT else logging.INFO,
        "the context holds %d tokens: memory is too small for the model's %d",
        tokens,
        most,
    )
