"""Builds the service from its parts."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import torch

from telecine_server import metrics
from telecine_server.cache.tiers import DiskTier, MemoryTier
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.decode.startup import open_reader
from telecine_server.decode.thumbnails import Thumbnails
from telecine_server.encoder import runs_kernels
from telecine_server.engine.base import Engine
from telecine_server.engine.select import engine_name, start_engine
from telecine_server.errors import CannotStart
from telecine_server.info import describe
from telecine_server.media.store import MediaStore
from telecine_server.models.family import ModelOptions
from telecine_server.models.load import load_family
from telecine_server.models.lora import Lora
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


@asynccontextmanager
async def assemble(settings: Settings) -> AsyncIterator[tuple[Service, Engine]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chosen_engine = engine_name(settings.engine)
    _watch_gpu_memory(device)
    media, cache = _open_storage(settings, device)
    lora = Lora(settings.lora) if settings.lora else None
    options = ModelOptions(
        settings.dtype,
        settings.revision,
        settings.trust_remote_code,
        settings.video_options,
        settings.image_options,
    )
    family = load_family(settings.model, device, options)
    on_gpu = device.type == "cuda"
    # The pixel kernel takes a frame's planes. Without it, only NVDEC is worth having them for.
    planes = runs_kernels(device) if isinstance(family, TowerFamily) else None if on_gpu else False
    async with open_reader(settings.decoder, planes, on_gpu, settings.decode_timeout) as reader:
        visuals = Visuals(family, reader, cache, settings.replicas_on_host)
        planner = Planner(family, reader)
        with closing(start_engine(chosen_engine, family, settings, lora)) as engine:
            await engine.warm_up()
            prompter = Prompter(media, planner, PromptBuilder(family), engine.max_model_len)
            pipeline = Pipeline(prompter, visuals, engine)
            info = describe(settings, family, lora, engine, reader.video_decoders)
            transcripts = Transcripts(settings.speech_model, settings.cache_dir, reader, device)
            yield Service(info, media, pipeline, transcripts, Thumbnails(reader)), engine


def _watch_gpu_memory(device: torch.device) -> None:
    used, total = metrics.GPU_MEMORY.labels("used"), metrics.GPU_MEMORY.labels("total")
    if device.type == "cuda":
        capacity = torch.cuda.mem_get_info()[1]
        total.set(capacity)
        used.set_function(lambda: capacity - torch.cuda.mem_get_info()[0])


def _open_storage(settings: Settings, device: torch.device) -> tuple[MediaStore, VisualCache]:
    try:
        uploads = Folder(settings.cache_dir / "uploads-v1", settings.upload_bytes)
        disk = DiskTier(settings.cache_dir, settings.disk_cache_bytes)
    except OSError as error:
        raise CannotStart(
            f"cannot use {settings.cache_dir} as the cache folder: {error.strerror}"
        ) from error
    on_device = MemoryTier("device", device, settings.device_cache_bytes)
    on_host = MemoryTier("host", torch.device("cpu"), settings.host_cache_bytes)
    return MediaStore(uploads, settings.media_roots), VisualCache([on_device, on_host, disk])
