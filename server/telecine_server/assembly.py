"""Builds the service from its parts."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.metadata import version

import torch

from telecine_proto import pb
from telecine_server import metrics
from telecine_server.cache.tiers import DiskTier, MemoryTier
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.decode.startup import open_reader
from telecine_server.decode.thumbnails import Thumbnails
from telecine_server.encoder import runs_kernels
from telecine_server.engine.base import Engine
from telecine_server.engine.select import engine_name, start_engine
from telecine_server.errors import CannotStart
from telecine_server.media.store import MediaStore
from telecine_server.models.family import load_family
from telecine_server.models.precision import dtype_name
from telecine_server.models.prompt import PromptBuilder
from telecine_server.pipeline import Pipeline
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
    async with open_reader(settings.decoder, runs_kernels(device), device.type == "cuda") as reader:
        family = load_family(settings.model, device, settings.dtype)
        max_model_len = settings.max_model_len or family.context_length
        if max_model_len > family.context_length:
            raise CannotStart(
                f"--max-model-len {max_model_len} is over the model's {family.context_length}"
            )
        info = pb.GetServerInfoResponse(
            version=version("telecine"),
            model=settings.model,
            model_digest=family.checkpoint.digest(),
            engine=chosen_engine,
            device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
            dtype=dtype_name(family.precision.language),
            vision_dtype=dtype_name(family.precision.vision),
            max_model_len=max_model_len,
            decoders=reader.video_decoders,
        )
        visuals, prompts = Visuals(family, reader, cache), PromptBuilder(family)
        engine = start_engine(chosen_engine, family, max_model_len, settings)
        with closing(engine):
            await engine.warm_up(family.visual_token_id, family.hidden_size)
            pipeline = Pipeline(media, visuals, prompts, engine, max_model_len)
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
