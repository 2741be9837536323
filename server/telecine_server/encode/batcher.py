"""The fast route's encoder, which runs the model's vision tower on chunks of frames."""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from telecine_media.frame import Frame
from telecine_media.index import Track
from telecine_media.reader import MediaReader
from telecine_server import metrics
from telecine_server.core import MediaKind, MediaLayout, MediaPlan
from telecine_server.encode.base import EncoderOutput, VisualEncoder
from telecine_server.encode.host_pixels import HostPixels
from telecine_server.encode.tower_run import Downloader, MakePixels, TowerRun
from telecine_server.encode.tower_thread import TowerThread
from telecine_server.errors import OverLimit
from telecine_server.models.adapter import VisionTower
from telecine_server.timing import Stopwatch

if TYPE_CHECKING:
    from telecine_server.encode.device_pixels import DevicePixels

# Fixed at start-up, so that a video's embeddings do not depend on what else is running. A GPU gets
# up to 30,000 patches at once. A CPU gains nothing from batches, and small ones cancel quickly.
_PIXELS_PER_CHUNK = {"cpu": 2 * 512**2, "cuda": 32 * 512**2}
_TILE = 512, 512
# Decoded frames are far larger than their pixels, so they are turned into pixels in batches.
_MAX_BATCH_FRAMES = 32
_MAX_DECODED_PIXELS = 32 * 1920 * 1080


class _Batch(NamedTuple):
    make_pixels: MakePixels
    ends_chunk: bool  # Whether the tower then runs, on this batch and those before it.


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def video_pixels(device: torch.device, dtype: torch.dtype) -> "HostPixels | DevicePixels":
    """Returns what turns decoded frames into the tower's input on this device."""
    if not runs_kernels(device):
        return HostPixels()
    from telecine_server.encode.device_pixels import DevicePixels  # Needs Triton.

    return DevicePixels(device, dtype)


class TowerBatcher(VisualEncoder):
    """Runs a vision tower a chunk at a time. Callers take turns, and each one's files go in order.

    Embeddings go straight to host memory, so the device holds one chunk however long the video.
    """

    def __init__(self, tower: VisionTower, max_pixels: int | None = None) -> None:
        """`max_pixels` is how many the tower may take at once in its share of the GPU's memory."""
        super().__init__(tower.config)
        self._tower, self._max_pixels = tower, max_pixels or math.inf
        # On a CPU a video's chunk takes seconds, so images run beside it. A GPU has room for one.
        shared = TowerThread()
        on_cpu = self._device.type == "cpu"
        self._threads = {"video": shared, "image": TowerThread() if on_cpu else shared}
        self._downloader = None if on_cpu else Downloader()
        self._pixels = video_pixels(self._device, self._dtype)
        self.pixels_name = self._pixels.name
        self.pixel_code_version = tower.pixel_code_version

    def _content_digest(self, kind: MediaKind) -> str:
        return self._tower.digests[kind]

    def nbytes(self, plan: MediaPlan) -> int:
        return math.prod(self._output_shape(plan.layout)) * self._dtype.itemsize

    async def encode(
        self, plan: MediaPlan, reader: MediaReader, stopwatch: Stopwatch
    ) -> EncoderOutput:
        """Refuses an image that the tower cannot hold, before it is decoded."""
        layout = plan.layout
        if not plan.video and (size := self._tower.tile_pixels(layout)) > self._max_pixels:
            fitting = int(layout.num_tokens * self._max_pixels / size)
            raise OverLimit(
                f"the image has {layout.num_tokens} tokens, and the vision tower's share of this "
                f"GPU holds {fitting}: shrink the image, or serve with a smaller "
                "--image-option size"
            )
        return await super().encode(plan, reader, stopwatch)

    async def encode_image(
        self, image: Frame, layout: MediaLayout, stopwatch: Stopwatch
    ) -> torch.Tensor:
        with stopwatch.stage("pixels"):  # On the host, so the tower's thread need not wait for it.
            pixels = await asyncio.to_thread(
                self._tower.image_pixels, torch.as_tensor(image), layout
            )

        async def batches() -> AsyncIterator[_Batch]:
            for tiles in pixels.split(self._chunk_size(_TILE)):
                yield _Batch(partial(tiles.to, self._device, self._dtype), ends_chunk=True)

        return await self._encode(batches(), layout, stopwatch)

    async def encode_video(
        self,
        frames: AsyncIterable[Frame],
        count: int,
        track: Track,
        layout: MediaLayout,
        stopwatch: Stopwatch,
    ) -> torch.Tensor:
        steps = layout.steps
        assert steps
        chunk_size = self._chunk_size(steps.sizes[-1])
        batch_size = min(_MAX_DECODED_PIXELS // (track.height * track.width), _MAX_BATCH_FRAMES)

        def to_pixels(batch: list[Frame]) -> torch.Tensor:
            moved = [torch.as_tensor(frame).to(self._device, non_blocking=True) for frame in batch]
            pixels = self._pixels(torch.stack(moved), track, steps)
            batch.clear()
            return pixels.to(self._device, self._dtype)

        async def batches() -> AsyncIterator[_Batch]:
            batch, taken = [], 0
            async for frame in frames:
                batch.append(frame)
                taken += 1
                ends_chunk = taken % chunk_size == 0 or taken == count
                if ends_chunk or len(batch) >= batch_size:
                    yield _Batch(partial(to_pixels, batch), ends_chunk)
                    batch = []

        return await self._encode(batches(), layout, stopwatch)

    def _output_shape(self, layout: MediaLayout) -> tuple[int, int]:
        return layout.token_counts[layout.kind], self._tower.embedding_width

    def _chunk_size(self, size: tuple[int, int]) -> int:
        """Returns an even number of frames, since some towers take them in pairs."""
        pixels = min(_PIXELS_PER_CHUNK[self._device.type], self._max_pixels)
        return max(int(pixels // (size[0] * size[1])) // 2, 1) * 2

    async def _encode(
        self, batches: AsyncIterable[_Batch], layout: MediaLayout, stopwatch: Stopwatch
    ) -> torch.Tensor:
        run = TowerRun(self._tower, layout, self._output_shape(layout), self._downloader)
        queued = deque[asyncio.Future[None]]()
        try:
            async for batch in batches:
                add = partial(run.add, *batch, time.perf_counter())
                queued.append(self._threads[layout.kind].submit(add))
                # One batch waits behind the one that runs, or a later file would take its turn.
                if len(queued) > 1:
                    await queued.popleft()
                    run.report_times(stopwatch)
            while queued:
                await queued.popleft()
            output = await run.result()
        except torch.OutOfMemoryError as error:
            raise OverLimit("the GPU ran out of memory while encoding the frames") from error
        finally:
            for future in queued:
                if not future.cancel():
                    future.exception()  # asyncio would log an error that no one has read.
            run.report_times(stopwatch)
        metrics.ENCODES.inc()
        return output
