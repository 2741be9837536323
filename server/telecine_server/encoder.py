"""Puts frames through the model's pixel steps and vision tower, a chunk at a time."""

import asyncio
import os
import time
from collections.abc import AsyncIterable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import torch

from telecine_server import metrics
from telecine_server.decode.decoder import Frame
from telecine_server.decode.index import Track
from telecine_server.errors import OverLimit
from telecine_server.models.family import Family
from telecine_server.models.host_pixels import HostPixels
from telecine_server.models.pixel_steps import PixelSteps
from telecine_server.timing import Stopwatch

if TYPE_CHECKING:
    from telecine_server.models.device_pixels import DevicePixels

# Fixed, so that a video's tokens do not depend on what else is running. A GPU gets some 30,000
# patches at once. A CPU gains nothing from batches, and small ones let a cancelled query stop soon.
_FRAMES_PER_CHUNK = {"cpu": 2, "cuda": 32}


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def video_pixels(device: torch.device, dtype: torch.dtype) -> "HostPixels | DevicePixels":
    if not runs_kernels(device):
        return HostPixels()
    from telecine_server.models.device_pixels import DevicePixels  # Needs Triton.

    return DevicePixels(device, dtype)


class Encoder:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._chunk = _FRAMES_PER_CHUNK[family.device.type]
        self._thread = ThreadPoolExecutor(1, "encoder")
        self.video_pixels = video_pixels(family.device, family.precision.vision)

    async def encode_image(self, image: Frame, stopwatch: Stopwatch) -> torch.Tensor:
        to_pixels = partial(self._family.image_pixels, torch.as_tensor(image))
        tokens = await self._tokens(to_pixels, stopwatch)
        metrics.ENCODES.inc()
        return torch.cat(tokens)

    async def encode_video(
        self, frames: AsyncIterable[Frame], track: Track, steps: PixelSteps, stopwatch: Stopwatch
    ) -> torch.Tensor:
        def to_pixels(chunk: list[Frame]) -> torch.Tensor:
            device = self._family.device
            moved = [torch.as_tensor(frame).to(device, non_blocking=True) for frame in chunk]
            return self.video_pixels(torch.stack(moved), track, steps)

        chunk: list[Frame] = []
        tokens = []
        async for frame in frames:
            chunk.append(frame)
            if len(chunk) == self._chunk:
                tokens += await self._tokens(partial(to_pixels, chunk), stopwatch)
                chunk = []
        if chunk:
            tokens += await self._tokens(partial(to_pixels, chunk), stopwatch)
        metrics.ENCODES.inc()
        return torch.cat(tokens)

    async def _tokens(
        self, to_pixels: Callable[[], torch.Tensor], stopwatch: Stopwatch
    ) -> list[torch.Tensor]:
        pixels = await self._run("pixels", to_pixels, stopwatch)
        return [
            await self._run("encode", partial(self._family.encode, batch), stopwatch)
            for batch in pixels.split(self._chunk)
        ]

    async def _run(
        self, stage: str, step: Callable[[], torch.Tensor], stopwatch: Stopwatch
    ) -> torch.Tensor:
        def timed() -> tuple[torch.Tensor, float]:
            started = time.perf_counter()
            with torch.inference_mode():
                result = step()
            if result.is_cuda:
                torch.cuda.current_stream().synchronize()
            return result, time.perf_counter() - started

        asked = time.perf_counter()
        try:
            result, seconds = await asyncio.get_running_loop().run_in_executor(self._thread, timed)
        except torch.OutOfMemoryError as error:
            raise OverLimit("the GPU ran out of memory while encoding the frames") from error
        stopwatch.add(stage, seconds)
        stopwatch.add("wait", time.perf_counter() - asked - seconds)
        return result
