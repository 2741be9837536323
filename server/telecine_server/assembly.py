"""Builds the server's components from its settings."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from dataclasses import dataclass

import torch

from telecine_media.host import usable_cores
from telecine_media.reader import MediaReader, open_reader
from telecine_server import metrics
from telecine_server.asr.transcripts import Transcripts
from telecine_server.cache.tiers import DiskTier, MemoryTier
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.config import ServerConfig
from telecine_server.core import Modality, ServerInfo
from telecine_server.device import choose_device, driver_cuda_version, limit_threads, why_no_gpu
from telecine_server.encode.base import Encoder
from telecine_server.encode.batcher import TowerBatcher, runs_kernels
from telecine_server.encode.passthrough import FramePassthrough
from telecine_server.encode.provider import EmbeddingProvider
from telecine_server.engine.base import Engine
from telecine_server.engine.select import engine_name, start_engine, vllm_obstacle
from telecine_server.errors import CannotStart
from telecine_server.info import describe_server
from telecine_server.inputs.media_store import MediaStore
from telecine_server.inputs.planner import RequestPlanner
from telecine_server.inputs.prompt import PromptBuilder
from telecine_server.loading import load_model, report_model
from telecine_server.logs import progress
from telecine_server.memory.card import Card
from telecine_server.memory.plan import MemoryPlan
from telecine_server.memory.startup import limit_server
from telecine_server.models.adapter import ModelAdapter
from telecine_server.models.lora import Lora
from telecine_server.pipeline import Pipeline
from telecine_server.scheduler import Scheduler
from telecine_server.storage.folder import Folder

log = logging.getLogger(__name__)

ModelLoader = Callable[[ServerConfig, torch.device], tuple[ModelAdapter, MemoryPlan | None]]
EngineStarter = Callable[[str, ModelAdapter, ServerConfig, Lora | None, MemoryPlan | None], Engine]


@dataclass(frozen=True)
class Components:
    """The parts of a running server that its APIs call."""

    info: ServerInfo
    scheduler: Scheduler
    store: MediaStore
    reader: MediaReader
    pipeline: Pipeline
    transcripts: Transcripts
    engine: Engine


@asynccontextmanager
async def assemble(
    config: ServerConfig,
    load_model: ModelLoader = load_model,
    start_engine: EngineStarter = start_engine,
) -> AsyncIterator[Components]:
    """Loads the model and starts the decoders and the engine, which stop when the block ends."""
    device, chosen_engine = choose_device(), engine_name(config.engine)
    _check_host(device, chosen_engine)
    _watch_gpu_memory(device)
    cores = usable_cores(config.scheduler.replicas_on_host)
    limit_threads(device, cores)
    lora = Lora(config.lora) if config.lora else None
    uploads, disk_tier = _open_storage(config)
    model, memory = load_model(config, device)
    if memory and chosen_engine == "vllm":
        limit_server(memory)
    tiers = [MemoryTier("host", torch.device("cpu"), config.host_cache_bytes), disk_tier]
    if not memory or memory.cache:
        device_bytes = memory.cache if memory else config.device_cache_bytes
        tiers.insert(0, MemoryTier("device", device, device_bytes))
    cache = VisualCache(tiers)

    log.info("starting the decoders")
    async with _open_reader(config, model, memory, cores) as reader:
        # Before the engine, which sizes its KV cache by the memory that is left.
        encoders = make_encoders(model, memory)
        with progress(f"starting the {chosen_engine} engine"):
            engine = start_engine(chosen_engine, model, config, lora, memory)
        with closing(engine):
            with progress("warming up"):
                await engine.warm_up()
            model = model.limited_to(engine.modalities)
            report_model(model, engine, config)

            scheduler = Scheduler(config.scheduler, engine.kv_cache_capacity)
            store = MediaStore(uploads, config.media_roots)
            prompts = PromptBuilder(model.template)
            planner = RequestPlanner(model, store, reader, prompts, engine.max_model_len)
            provider = EmbeddingProvider(encoders, reader, cache, scheduler)
            pipeline = Pipeline(scheduler, planner, provider, prompts, engine)
            with progress("hashing the checkpoint"):
                info = describe_server(config, model, lora, engine, reader.video_decoders)
            speech_bytes = memory.speech if memory else 0
            transcripts = Transcripts(
                config.speech_model, config.cache_dir, reader, scheduler, device, speech_bytes
            )
            try:
                yield Components(info, scheduler, store, reader, pipeline, transcripts, engine)
            finally:
                await cache.drain()


def make_encoders(model: ModelAdapter, memory: MemoryPlan | None) -> dict[Modality, Encoder]:
    visual: Encoder
    if model.tower:
        visual = TowerBatcher(model.tower, memory.tower_pixels if memory else None)
    else:
        visual = FramePassthrough(model.config)
    return {"image": visual, "video": visual}


def _open_reader(
    config: ServerConfig, model: ModelAdapter, memory: MemoryPlan | None, cores: int
) -> AbstractAsyncContextManager[MediaReader]:
    device = model.config.device
    on_gpu = device.type == "cuda"
    want_planes: bool | None
    if model.tower:
        want_planes = runs_kernels(device)  # The pixel kernel takes a frame's planes.
    elif on_gpu:
        want_planes = None  # Planes are then worth having only for the sake of NVDEC.
    else:
        want_planes = False
    return open_reader(
        config.decoder,
        want_planes,
        pin_memory=on_gpu,
        stall_timeout_s=config.decode_timeout,
        budget=memory.decoders if memory else None,
        observer=metrics.DecodeMetrics(),
        cores=cores,
        spare_workers=config.scheduler.max_concurrent_decodes,
    )


def _check_host(device: torch.device, chosen_engine: str) -> None:
    if chosen_engine == "vllm" and (obstacle := vllm_obstacle(device)):
        raise CannotStart(obstacle)
    if device.type != "cuda" and driver_cuda_version():
        log.warning("running on the CPU, since no GPU can be used: %s", why_no_gpu())


def _watch_gpu_memory(device: torch.device) -> None:
    used, total = metrics.GPU_MEMORY.labels("used"), metrics.GPU_MEMORY.labels("total")
    if device.type == "cuda":
        capacity = Card.current().total
        total.set(capacity)
        used.set_function(lambda: capacity - Card.current().free)


def _open_storage(config: ServerConfig) -> tuple[Folder, DiskTier]:
    try:
        uploads = Folder(config.cache_dir / "uploads-v1", config.upload_bytes)
        return uploads, DiskTier(config.cache_dir, config.disk_cache_bytes)
    except OSError as error:
        raise CannotStart(
            f"cannot use {config.cache_dir} as the cache folder: {error.strerror}"
        ) from error
