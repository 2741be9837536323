"""Makes what is cached of an image or video, a chunk at a time: visual tokens, or plain frames."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import torch

from telecine_media.frame import Frame, as_rgb
from telecine_media.index import Track
from telecine_server import metrics
from telecine_server.encode.host_pixels import HostPixels, resized
from telecine_server.errors import OverLimit
from telecine_server.models.family import Layout
from telecine_server.models.tower import TowerFamily
from telecine_server.timing import Stopwatch

if TYPE_CHECKING:
    from telecine_server.encode.device_pixels import DevicePixels

T = TypeVar("T")

# Fixed at start-up, so that a video's tokens do not depend on what else is running. A GPU gets up
# to 30,000 patches at once. A CPU gains nothing from batches, and small ones make cancelling quick.
_PIXELS_PER_CHUNK = {"cpu": 2 * 512**2, "cuda": 32 * 512**2}
_TILE = 512, 512
_MOST_FRAMES = 32
_MOST_DECODED_PIXELS = 32 * 1920 * 1080


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def video_pixels(device: torch.device, dtype: torch.dtype) -> "HostPixels | DevicePixels":
    if not runs_kernels(device):
        return HostPixels()
    from telecine_server.encode.device_pixels import DevicePixels  # Needs Triton.

    return DevicePixels(device, dtype)


class Encoder:
    """Tokens go straight to host memory, so the device holds one chunk however long the video."""

    def __init__(self, family: TowerFamily, max_pixels: int | None = None) -> None:
        """`max_pixels` is how many the tower may take at once in its share of the GPU's memory."""
        self._family, self._max_pixels = family, max_pixels or math.inf
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._pixels = video_pixels(family.device, family.precision.vision)
        self.pixels_name = self._pixels.name

    def nbytes(self, layout: Layout, frames: int) -> int:
        return layout.tokens * self._family.token_width * self._family.precision.vision.itemsize

    async def image(self, image: Frame, layout: Layout, stopwatch: Stopwatch) -> torch.Tensor:
        with stopwatch.stage("pixels"):  # On the host, so the tower's thread need not wait for it.
            pixels = await asyncio.to_thread(
                self._family.image_pixels, torch.as_tensor(image), layout
            )
        size = pixels[0].numel() // 3  # Of a tile, or of a whole image that is not tiled.
        if size > self._max_pixels:
            fitting = int(layout.tokens * self._max_pixels / size)
            raise OverLimit(
                f"the image has {layout.tokens} tokens, and the vision tower's share of this GPU "
                f"holds {fitting}: shrink the image, or serve with a smaller --image-option size"
            )
        tokens, filled = self._room_for(layout), 0
        for batch in pixels.split(self._chunk(_TILE)):
            filled += await self._encode(batch, layout, tokens[filled:], stopwatch)
        return _whole(tokens, filled)

    async def video(
        self,
        frames: AsyncIterable[Frame],
        count: int,
        track: Track,
        layout: Layout,
        stopwatch: Stopwatch,
    ) -> torch.Tensor:
        steps, device = layout.steps, self._family.device
        assert steps

        def to_pixels() -> torch.Tensor:
            moved = [torch.as_tensor(frame).to(device, non_blocking=True) for frame in chunk]
            return self._pixels(torch.stack(moved), track, steps)

        size = self._chunk(steps.sizes[-1], _MOST_DECODED_PIXELS // (track.height * track.width))
        tokens, filled, chunk = self._room_for(layout), 0, list[Frame]()
        async for frame in frames:
            chunk.append(frame)
            count -= 1
            if len(chunk) == size or not count:
                pixels = await self._run("pixels", to_pixels, stopwatch)
                chunk.clear()
                filled += await self._encode(pixels, layout, tokens[filled:], stopwatch)
        return _whole(tokens, filled)

    def _chunk(self, size: tuple[int, int], most: int = _MOST_FRAMES) -> int:
        """An even number, since some towers take frames in pairs."""
        pixels = min(_PIXELS_PER_CHUNK[self._family.device.type], self._max_pixels)
        fitting = int(pixels // (size[0] * size[1]))
        return max(min(fitting, most, _MOST_FRAMES) // 2, 1) * 2

    def _room_for(self, layout: Layout) -> torch.Tensor:
        family = self._family
        return torch.empty(layout.tokens, family.token_width, dtype=family.precision.vision)

    async def _encode(
        self, pixels: torch.Tensor, layout: Layout, room: torch.Tensor, stopwatch: Stopwatch
    ) -> int:
        def encode() -> int:
            made = self._family.encode(pixels.to(self._family.device, room.dtype), layout)
            room[: len(made)] = made
            return len(made)

        return await self._run("encode", encode, stopwatch)

    async def _run(self, stage: str, step: Callable[[], T], stopwatch: Stopwatch) -> T:
        def timed() -> tuple[T, float]:
            started = time.perf_counter()
            with torch.inference_mode():
                result = step()
            if self._family.device.type == "cuda":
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


def _whole(tokens: torch.Tensor, filled: int) -> torch.Tensor:
    if filled != len(tokens):
        raise RuntimeError(f"planned {len(tokens)} tokens, made {filled}")
    metrics.ENCODES.inc()
    return tokens


class FrameKeeper:
    """The general route's stand-in for an encoder. It keeps [frames, height, width, 3] of RGB."""

    pixels_name = "frames"

    def nbytes(self, layout: Layout, frames: int) -> int:
        assert layout.steps
        return frames * 3 * layout.steps.patch[0] * layout.steps.patch[1]

    async def image(self, image: Frame, layout: Layout, stopwatch: Stopwatch) -> torch.Tensor:
        return torch.as_tensor(image)[None]

    async def video(
        self,
        frames: AsyncIterable[Frame],
        count: int,
        track: Track,
        layout: Layout,
        stopwatch: Stopwatch,
    ) -> torch.Tensor:
        steps = layout.steps
        assert steps
        kept = torch.empty(count, *steps.patch, 3, dtype=torch.uint8)
        places = iter(kept)

        def keep(frame: Frame) -> None:
            # On the host, since this route has no share of the GPU's memory to convert in.
            rgb = torch.as_tensor(as_rgb(torch.as_tensor(frame).cpu(), track))
            next(places).copy_(resized(rgb[None], steps.sizes, steps.resample)[0].permute(1, 2, 0))

        async for frame in frames:
            with stopwatch.stage("pixels"):
                await asyncio.to_thread(keep, frame)
        return kept
