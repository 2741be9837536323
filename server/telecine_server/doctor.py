"""What a server on this host would use, and how to get what is missing."""

import asyncio
import platform
from importlib.metadata import version
from typing import NamedTuple

import torch

from telecine_media.backends.base import AUTO, DECODERS
from telecine_media.reader import open_reader
from telecine_server.device import choose_device, why_no_gpu
from telecine_server.encode.batcher import video_pixels
from telecine_server.engine.select import engine_name, vllm_obstacle
from telecine_server.errors import UserFacingError
from telecine_server.memory.card import GIB, Card
from telecine_server.memory.plan import PlanOptions, plan_memory
from telecine_server.memory.refusal import refusal
from telecine_server.memory.startup import estimate
from telecine_server.models.attention import SDPA, choose_attention
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.precision import choose_precision
from telecine_server.models.registry import has_fast_route

_HEAD_SIZE = 64


class Finding(NamedTuple):
    subject: str
    ok: bool
    detail: str


class MemoryFinding(NamedTuple):
    ok: bool
    detail: str
    max_model_len: int


def examine_memory(model: str, gpu_gb: float | None) -> MemoryFinding:
    """Plans as `serve` would with no options, on this GPU or on an idle one of that size."""
    if gpu_gb is None and not torch.cuda.is_available():
        return MemoryFinding(False, "there is no GPU to plan for: give --gpu-gb", 0)
    checkpoint = Checkpoint(model)
    card = Card.current() if gpu_gb is None else Card.sold_as(gpu_gb)
    plan = plan_memory(card, estimate(checkpoint, has_fast_route(checkpoint)), PlanOptions())
    return MemoryFinding(plan.fits, str(plan) if plan.fits else refusal(plan), plan.max_model_len)


def examine() -> list[Finding]:
    """Starts and checks each part as the server would."""
    device = choose_device()
    gpu = device.type == "cuda"
    dtype = choose_precision("auto", torch.float32, device).vision
    pixels = video_pixels(device, dtype).name
    flash = choose_attention(device, dtype, _HEAD_SIZE) != SDPA
    decoders = {name: asyncio.run(_decoder(name)) for name in DECODERS}
    flash_hint = "install the vllm extra or flash-attn" if gpu else "flash-attn needs a GPU"
    return [
        Finding("python", True, f"{platform.python_version()}, torch {version('torch')}"),
        _gpu(),
        *decoders.values(),
        Finding("auto decoder", True, " and ".join(name for name in AUTO if decoders[name].ok)),
        Finding("pixels", pixels == "triton", _PIXELS[pixels]),
        Finding("attention", flash, "flash-attn" if flash else f"SDPA; {flash_hint}"),
        _engine(device),
    ]


_PIXELS = {
    "triton": "the Triton kernel",
    "torch": "PyTorch, because the Triton kernel failed its check; Triton needs a C compiler",
    "host": "torchvision on the CPU; the Triton kernel needs a GPU",
}


def _gpu() -> Finding:
    if torch.cuda.is_available():
        total, free = (size / GIB for size in Card.current())
        return Finding(
            "gpu", True, f"{torch.cuda.get_device_name()}, {free:.0f}/{total:.0f} GiB free"
        )
    return Finding("gpu", False, f"none; {why_no_gpu()}")


def _engine(device: torch.device) -> Finding:
    if engine_name("auto") == "vllm":
        obstacle = vllm_obstacle(device)
        return Finding("engine", not obstacle, obstacle or "vllm")
    on_gpu = device.type == "cuda"
    hint = "install telecine's vllm extra" if on_gpu else "`make install` brings a CPU build"
    return Finding("engine", False, f"transformers; {hint}")


async def _decoder(name: str) -> Finding:
    try:
        async with open_reader(name) as reader:
            count = reader.pool.sizes[name]
            if reader.pool.on_gpu[name]:
                return Finding(name, True, f"on the GPU, {count} engines")
            return Finding(name, True, f"on the CPU, {count} workers")
    except UserFacingError as error:
        return Finding(name, False, str(error.__cause__ or error))
