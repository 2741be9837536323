"""Builds the service from its parts."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext

import torch

from telecine_server import metrics
from telecine_server.cache.tiers import DiskTier, MemoryTier
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.decode.startup import open_reader
from telecine_server.decode.thumbnails import Thumbnails
from telecine_server.device import choose_device, driver_cuda_version, why_no_gpu
from telecine_server.encoder import Encoder, FrameKeeper, runs_kernels
from telecine_server.engine.base import Engine
from telecine_server.engine.select import (
    check_max_model_len,
    engine_name,
    start_engine,
    vllm_obstacle,
)
from telecine_server.errors import CannotStart
from telecine_server.info import describe
from telecine_server.logs import progress
from telecine_server.media.store import MediaStore
from telecine_server.memory.card import Card
from telecine_server.memory.plan import USEFUL_CONTEXT, MemoryPlan
from telecine_server.memory.startup import limit_server, plan_or_refuse
from telecine_server.models.family import Family, ModelOptions
from telecine_server.models.load import has_fast_route, open_family, with_tower
from telecine_server.models.lora import Lora
from telecine_server.models.precision import dtype_name
from telecine_server.models.prompt import PromptBuilder
from telecine_server.models.tower import TowerFamily
from telecine_server.pipeline import Pipeline
from telecine_server.planning import Planner
from telecine_server.prompting import Prompter
from telecine_server.rpc.service import Service
from telecine_server.settings import Settings
from telecine_server.speech.transcripts import Transcripts
from telecine_server.storage.folder import Folder
from telecine_server.visuals import Visuals

log = logging.getLogger(__name__)


@asynccontextmanager
async def assemble(settings: Settings) -> AsyncIterator[tuple[Service, Engine]]:
    device, chosen_engine = choose_device(), engine_name(settings.engine)
    on_gpu = device.type == "cuda"
    if chosen_engine == "vllm" and (obstacle := vllm_obstacle(device)):
        raise CannotStart(obstacle)
    if not on_gpu and driver_cuda_version():
        log.warning("running on the CPU, since no GPU can be used: %s", why_no_gpu())
    _watch_gpu_memory(device)
    lora = Lora(settings.lora) if settings.lora else None
    uploads, disk = _open_storage(settings)
    family, memory = _load_model(settings, device)
    if memory and chosen_engine == "vllm":
        limit_server(memory)
    on_device = memory.cache if memory else settings.device_cache_bytes
    cache = VisualCache(
        [
            MemoryTier("device", device, on_device),
            MemoryTier("host", torch.device("cpu"), settings.host_cache_bytes),
            disk,
        ]
    )
    # The pixel kernel takes a frame's planes. Without it, only NVDEC is worth having them for.
    planes = runs_kernels(device) if isinstance(family, TowerFamily) else None if on_gpu else False
    log.info("starting the decoders")
    budget, patience = memory.decoders if memory else None, settings.decode_timeout
    async with open_reader(settings.decoder, planes, on_gpu, patience, budget) as reader:
        encoder = (
            Encoder(family, memory.tower_pixels if memory else None)
            if isinstance(family, TowerFamily)
            else FrameKeeper()
        )
        visuals = Visuals(family, encoder, reader, cache, settings.replicas_on_host)
        with progress(f"starting the {chosen_engine} engine"):
            engine = start_engine(chosen_engine, family, settings, lora, memory)
        with closing(engine):
            with progress("warming up"):
                await engine.warm_up()
            _report_model(family, engine, settings)
            media, planner = MediaStore(uploads, settings.media_roots), Planner(family, reader)
            prompter = Prompter(media, planner, PromptBuilder(family), engine.max_model_len)
            pipeline = Pipeline(prompter, visuals, engine)
            with progress("hashing the checkpoint"):
                info = describe(settings, family, lora, engine, reader.video_decoders)
            speech_bytes = memory.speech if memory else 0
            transcripts = Transcripts(
                settings.speech_model, settings.cache_dir, reader, device, speech_bytes
            )
            yield Service(info, media, pipeline, transcripts, Thumbnails(reader)), engine


def _load_model(settings: Settings, device: torch.device) -> tuple[Family, MemoryPlan | None]:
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


def _report_model(family: Family, engine: Engine, settings: Settings) -> None:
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


def _watch_gpu_memory(device: torch.device) -> None:
    used, total = metrics.GPU_MEMORY.labels("used"), metrics.GPU_MEMORY.labels("total")
    if device.type == "cuda":
        capacity = torch.cuda.mem_get_info()[1]
        total.set(capacity)
        used.set_function(lambda: capacity - torch.cuda.mem_get_info()[0])


def _open_storage(settings: Settings) -> tuple[Folder, DiskTier]:
    try:
        uploads = Folder(settings.cache_dir / "uploads-v1", settings.upload_bytes)
        return uploads, DiskTier(settings.cache_dir, settings.disk_cache_bytes)
    except OSError as error:
        raise CannotStart(
            f"cannot use {settings.cache_dir} as the cache folder: {error.strerror}"
        ) from error
