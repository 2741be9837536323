"""Puts frames through the model's pixel steps and vision tower, a chunk at a time."""

import asyncio
import time
from collections.abc import AsyncIterable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from telecine_server import metrics
from telecine_server.decode.decoder import Frame
from telecine_server.errors import OverLimit
from telecine_server.models.family import Family, Layout
from telecine_server.timing import Stopwatch

# Fixed, so that a video's tokens do not depend on what else is running. A CPU gains nothing from
# batches, and small ones let a cancelled query stop soon.
_FRAMES_PER_CHUNK = {"cpu": 2, "cuda": 16}


class Encoder:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._chunk = _FRAMES_PER_CHUNK[family.device.type]
        self._thread = ThreadPoolExecutor(1, "encoder")

    async def encode(
        self, frames: AsyncIterable[Frame], layout: Layout, stopwatch: Stopwatch
    ) -> torch.Tensor:
        """The visual tokens of an image or video, on the model's device."""
        chunk: list[Frame] = []
        tokens = []
        async for frame in frames:
            chunk.append(frame)
            if len(chunk) == self._chunk:
                tokens += await self._encode_chunk(chunk, layout, stopwatch)
                chunk = []
        if chunk:
            tokens += await self._encode_chunk(chunk, layout, stopwatch)
        metrics.ENCODES.inc()
        return torch.cat(tokens)

    async def _encode_chunk(
        self, chunk: list[Frame], layout: Layout, stopwatch: Stopwatch
    ) -> list[torch.Tensor]:
        def to_pixels() -> torch.Tensor:
            frames = [torch.as_tensor(frame, device=self._family.device) for frame in chunk]
            return self._family.pixels(torch.stack(frames).permute(0, 3, 1, 2), layout)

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
