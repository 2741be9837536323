"""One file's way through the vision tower, from batches of pixels to tokens in host memory."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures

import torch

from telecine_server.core import MediaLayout
from telecine_server.models.adapter import VisionTower
from telecine_server.storage.shared_memory import shared_empty
from telecine_server.timing import Stopwatch

# Gives one batch of pixels on the device. It is called on the tower's thread.
MakePixels = Callable[[], torch.Tensor]

_Mark = float | torch.cuda.Event  # A moment on the host's clock, or in the GPU's queue.


class Downloader:
    """Copies a chunk's tokens to the host while the GPU goes on with the next chunk."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._executor = futures.ThreadPoolExecutor(1, "download")
        self._last: list[futures.Future[None]] = []

    def submit(self, tokens: torch.Tensor, target: torch.Tensor) -> futures.Future[None]:
        """Returns once the chunk before has arrived, so that at most two are on the GPU."""
        ready = torch.cuda.Event(blocking=True)  # Waiting for it takes no CPU time.
        ready.record()
        earlier, self._last = self._last, [self._executor.submit(self._copy, tokens, target, ready)]
        futures.wait(earlier)
        return self._last[0]

    @torch.inference_mode()
    def _copy(self, tokens: torch.Tensor, target: torch.Tensor, ready: torch.cuda.Event) -> None:
        ready.synchronize()
        with torch.cuda.stream(self._stream):
            target.copy_(tokens)


class TowerRun:
    """Gathers a file's pixels into chunks, and fills its output with their tokens."""

    def __init__(
        self,
        tower: VisionTower,
        layout: MediaLayout,
        shape: tuple[int, int],
        downloader: Downloader | None,
    ) -> None:
        """`downloader` is None on a CPU."""
        self._tower, self._layout, self._downloader = tower, layout, downloader
        # Taking the pages costs more than the copy into them, so it is done beside the decoding.
        allocator = futures.ThreadPoolExecutor(1, "allocate")
        self._output = allocator.submit(shared_empty, shape, tower.config.precision.vision)
        allocator.shutdown(wait=False)
        self._batches: list[torch.Tensor] = []
        self._downloads: list[futures.Future[None]] = []
        self._spans = deque[tuple[str, _Mark, _Mark]]()  # Those not yet reported.
        self._filled, self._last_ended = 0, 0.0

    @torch.inference_mode()
    def add(self, make_pixels: MakePixels, ends_chunk: bool, queued_at: float) -> None:
        """Runs on the tower's thread. On a GPU it only queues the work."""
        self._spans.append(("wait", max(queued_at, self._last_ended), time.perf_counter()))
        started = self._mark()
        self._batches.append(make_pixels())
        self._spans.append(("pixels", started, made := self._mark()))
        if ends_chunk:
            tokens = self._tower.encode(self._take_chunk(), self._layout)
            self._spans.append(("encode", made, self._mark()))
            target = self._output.result()[self._filled : self._filled + len(tokens)]
            self._filled += len(tokens)
            if self._downloader:
                self._downloads.append(self._downloader.submit(tokens, target))
            else:
                target.copy_(tokens)
        self._last_ended = time.perf_counter()

    async def result(self) -> torch.Tensor:
        """Returns the tokens, once all are on the host. Every `add` must have returned."""
        for download in self._downloads:
            await asyncio.wrap_future(download)
        output = await asyncio.wrap_future(self._output)
        if self._filled != len(output):
            raise RuntimeError(f"planned {len(output)} tokens, made {self._filled}")
        return output

    def report_times(self, stopwatch: Stopwatch) -> None:
        """Adds the work that has ended since the last call. It never waits for the GPU."""
        while self._spans:
            stage, start, end = self._spans[0]
            if isinstance(start, float) and isinstance(end, float):
                stopwatch.add(stage, end - start)
            elif isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event):
                if not end.query():
                    return
                stopwatch.add(stage, start.elapsed_time(end) / 1000)
            self._spans.popleft()

    def _take_chunk(self) -> torch.Tensor:
        batches, self._batches = self._batches, []
        return torch.cat(batches) if len(batches) > 1 else batches[0]

    def _mark(self) -> _Mark:
        if not self._downloader:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
