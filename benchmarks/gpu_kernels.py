"""The kernels and the vision tower beside plain PyTorch, on random data at real sizes."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import interpolate
from transformers import SmolVLMVisionConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionTransformer

from telecine_kernels.pixels import Colour, pixels, pixels_reference, planes_to_rgb
from telecine_server.core import PixelSteps
from telecine_server.device import choose_device
from telecine_server.encode.device_pixels import DevicePixels
from telecine_server.models.attention import SDPA, choose_attention

Figures = Iterator[dict[str, Any]]

# Without a GPU each benchmark runs once at a token size, only to show that it works.
ON_GPU = torch.cuda.is_available()
DEVICE = choose_device()
DTYPE = torch.bfloat16


def milliseconds(function: Callable[[], Any]) -> float:
    if ON_GPU:
        from triton.testing import do_bench  # Clears the L2 cache between calls.

        return float(do_bench(function, return_mode="median"))
    started = time.perf_counter()
    function()
    return (time.perf_counter() - started) * 1000


def _processors_steps(planes: torch.Tensor, colour: Colour, steps: PixelSteps) -> torch.Tensor:
    """As transformers does them on a GPU, where it has only bicubic."""
    frames = planes_to_rgb(planes, colour).permute(0, 3, 1, 2).float()
    for size in steps.sizes:
        frames = interpolate(frames, size, mode="bicubic", antialias=True).clamp_(0, 255)
    return (frames * steps.scale[0] + steps.offset[0]).to(DTYPE)


def pixel_kernel() -> Figures:
    maker, colour = DevicePixels(DEVICE, DTYPE), Colour.of(1, False)
    count, side = (32, 512) if ON_GPU else (1, 32)
    for height in (360, 720, 1080, 2160) if ON_GPU else (36,):
        width, sizes = height * 16 // 9, ((side * 9 // 4, side * 4), (side, side))
        planes = torch.randint(256, (count, height * 3 // 2, width), device=DEVICE).byte()
        steps = PixelSteps(sizes, Image.Resampling.LANCZOS, (2 / 255,) * 3, (-1,) * 3, sizes[-1])
        plan = maker.plan((height, width), 0, colour, steps)
        yield {
            "frames": f"{count} of {width}x{height}",
            "kernel_ms": milliseconds(partial(pixels, planes, plan)),
            "pytorch_same_steps_ms": milliseconds(partial(pixels_reference, planes, plan)),
            "pytorch_processor_ms": milliseconds(partial(_processors_steps, planes, colour, steps)),
        }


@torch.inference_mode()
def tower() -> Figures:
    """SmolVLM2-256M's."""
    side, layers = (512, 12) if ON_GPU else (32, 1)
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    for attention in dict.fromkeys([SDPA, choose_attention(DEVICE, DTYPE, 64)]):
        config = SmolVLMVisionConfig(image_size=side, num_hidden_layers=layers, **sizes)
        model = SmolVLMVisionTransformer._from_config(config)
        model.config._attn_implementation = attention
        model.to(DEVICE, DTYPE)
        for count in (8, 16, 32, 64) if ON_GPU else (1,):
            frames = torch.randn(count, 3, side, side, device=DEVICE, dtype=DTYPE)
            rate = count * 1000 / milliseconds(partial(model, frames))
            yield {"attention": attention, "batch": count, "frames_per_second": rate}
