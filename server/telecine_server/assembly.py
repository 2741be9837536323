"""Builds the service from its parts."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import torch

from telecine_media.export import Thumbnails
from telecine_media.reader import open_reader
from telecine_server import metrics
from telecine_server.api.grpc import Service
from telecine_server.asr.transcripts import Transcripts
from telecine_server.cache.tiers import DiskTier, MemoryTier
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.config import Settings
from telecine_server.device import choose_device, driver_cuda_version, why_no_gpu
from telecine_server.encode.batcher import Encoder, FrameKeeper, runs_kernels
from telecine_server.encode.provider import Visuals
from telecine_server.engine.base import Engine
from telecine_server.engine.select import engine_name, start_engine, vllm_obstacle
from telecine_server.errors import CannotStart
from telecine_server.info import describe
from telecine_server.inputs.media_store import MediaStore
from telecine_server.inputs.planner import Planner
from telecine_server.inputs.prompt import PromptBuilder
from telecine_server.loading import load_model, report_model
from telecine_server.logs import progress
from telecine_server.memory.card import Card
from telecine_server.memory.startup import limit_server
from telecine_server.models.lora import Lora
from telecine_server.models.tower import TowerFamily
from telecine_server.pipeline import Pipeline
from telecine_server.prompting import Prompter
from telecine_server.storage.folder import Folder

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
    family, memory = load_model(settings, device)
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
    budget = memory.decoders if memory else None
    async with open_reader(
        settings.decoder, planes, on_gpu, settings.decode_timeout, budget, metrics.DecodeMetrics()
    ) as reader:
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
            report_model(family, engine, settings)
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


def _watch_gpu_memory(device: torch.device) -> None:
    used, total = metrics.GPU_MEMORY.labels("used"), metrics.GPU_MEMORY.labels("total")
    if device.type == "cuda":
        capacity = Card.current().total
        total.set(capacity)
        used.set_function(lambda: capacity - Card.current().free)


def _open_storage(settings: Settings) -> tuple[Folder, DiskTier]:
    try:
        uploads = Folder(settings.cache_dir / "uploads-v1", settings.upload_bytes)
        return uploads, DiskTier(settings.cache_dir, settings.disk_cache_bytes)
    except OSError as error:
        raise CannotStart(
            f"cannot use {settings.cache_dir} as the cache folder: {error.strerror}"
        ) from error
