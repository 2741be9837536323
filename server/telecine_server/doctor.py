"""What a server on this host would use, and how to get what is missing."""

import asyncio
import platform
from importlib.metadata import version
from typing import NamedTuple

import torch

from telecine_server.decode.decoder import AUTO, DECODERS
from telecine_server.decode.startup import open_reader
from telecine_server.encoder import video_pixels
from telecine_server.engine.select import engine_name
from telecine_server.errors import ServerError
from telecine_server.models.attention import SDPA, choose_attention
from telecine_server.models.precision import choose_precision

_HEAD_SIZE = 64


class Finding(NamedTuple):
    subject: str
    ok: bool
    detail: str


def examine() -> list[Finding]:
    """Each part is started and checked just as the server would."""
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    dtype = choose_precision("auto", torch.float32, device).vision
    pixels, engine = video_pixels(device, dtype).name, engine_name("auto")
    flash = choose_attention(device, dtype, _HEAD_SIZE) != SDPA
    decoders = {name: asyncio.run(_decoder(name)) for name in DECODERS}
    vllm_hint = "install telecine's vllm extra" if gpu else "`make install` brings a CPU build"
    flash_hint = "install the vllm extra or flash-attn" if gpu else "flash-attn needs a GPU"
    return [
        Finding("python", True, f"{platform.python_version()}, torch {version('torch')}"),
        _gpu(),
        *decoders.values(),
        Finding("auto decoder", True, " and ".join(name for name in AUTO if decoders[name].ok)),
        Finding("pixels", pixels == "triton", _PIXELS[pixels]),
        Finding("attention", flash, "flash-attn" if flash else f"SDPA; {flash_hint}"),
        Finding(
            "engine", engine == "vllm", "vllm" if engine == "vllm" else f"{engine}; {vllm_hint}"
        ),
    ]


_PIXELS = {
    "triton": "the Triton kernel",
    "torch": "PyTorch, because the Triton kernel failed its check; Triton needs a C compiler",
    "host": "torchvision on the CPU; the Triton kernel needs a GPU",
}


def _gpu() -> Finding:
    if torch.cuda.is_available():
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        return Finding(
            "gpu", True, f"{torch.cuda.get_device_name()}, {free:.0f}/{total:.0f} GiB free"
        )
    if not torch.version.cuda:
        return Finding("gpu", False, "none; this torch has no CUDA, so install a build that has")
    hint = f"it needs a driver for CUDA {torch.version.cuda}, and in a container --gpus all"
    return Finding("gpu", False, f"none; {hint}")


async def _decoder(name: str) -> Finding:
    try:
        async with open_reader(name) as reader:
            where = "GPU" if reader.pool.on_gpu[name] else "CPU"
            return Finding(name, True, f"on the {where}, {reader.pool.sizes[name]} workers")
    except ServerError as error:
        return Finding(name, False, str(error.__cause__ or error))
