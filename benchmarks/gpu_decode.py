"""Decoding on a GPU host: each decoder beside the peers, and all of them at work together."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.decode import compare, peer
from benchmarks.peers import GPU_PEERS
from benchmarks.videos import FOLDER, FPS, SECONDS, lengthen, make_video, scenery
from telecine_media.backends.base import DECODERS, REFERENCE, decoder_class
from telecine_media.backends.pyav.write import write_video
from telecine_media.errors import InvalidRequest, UserFacingError
from telecine_media.frame import host_rgb
from telecine_media.reader import MediaReader, open_reader
from telecine_server.config import SchedulerConfig

Figures = Iterator[dict[str, Any]]

ON_GPU = torch.cuda.is_available()
_LENGTHS = list(SECONDS.values()) if ON_GPU else [2]
_FRAMES = (8, 64, 768) if ON_GPU else (2,)
# The mean difference from pyav's frames that is allowed to a decoder with its own rounding.
_MEAN_LEVELS = 2.5
_BUSY = """
import os, torch
parent, matrix = os.getppid(), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
(matrix @ matrix)[0, 0].item()
print("busy", flush=True)
while os.getppid() == parent:
    for _ in range(20):
        product = matrix @ matrix
    torch.cuda.synchronize()
"""


def against_peers() -> Figures:
    videos, peers = [make_video(FOLDER, seconds, None) for seconds in _LENGTHS], []
    for name in GPU_PEERS:
        try:
            peer(name, videos[0], [0])
            peers.append(name)
        except RuntimeError as error:
            yield {"lacks": str(error)}
    for path in videos:
        for frames in _FRAMES:
            yield compare(path, frames, 1, "auto", peers)


def throughput(decoder: str) -> Figures:
    """Long videos a second at 64 frames, as the server reads them. auto should near the sum."""
    if missing := _missing(decoder):
        yield {"lacks": missing}
        return
    path = make_video(FOLDER, _LENGTHS[-1], None).resolve()
    yield asyncio.run(_check_and_measure(path, decoder))


def _missing(decoder: str) -> str | None:
    return None if decoder == "auto" else decoder_class(decoder).missing_from_host()


def beside_busy_gpu() -> Figures:
    """Each decoder on 1080p BT.709 while another process keeps the GPU busy, as vLLM does.

    It tries every decoder before it raises for those that failed.
    """
    size, seconds = ((1920, 1080), 120) if ON_GPU else ((320, 180), 1)
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        loop, pictures = Path(folder, "loop.mp4"), scenery(None, size)
        options = {"preset": "veryfast", "bf": "3", "g": "150", "sc_threshold": "0"}
        write_video(loop, islice(pictures, min(seconds, 5) * FPS), FPS, options=options, bt709=True)
        path = lengthen(loop, Path(folder, "video.mp4"), seconds)
        with _busy_gpu():
            for name in *DECODERS, "auto":
                if missing := _missing(name):
                    yield {"decoder": name, "lacks": missing}
                    continue
                try:
                    yield {"decoder": name} | asyncio.run(_check_and_measure(path, name))
                except UserFacingError as error:
                    failures.append(f"{name}: {error}")
    if failures:
        raise RuntimeError("; ".join(failures))


@contextmanager
def _busy_gpu() -> Iterator[None]:
    if not ON_GPU:
        yield
        return
    with subprocess.Popen([sys.executable, "-c", _BUSY], stdout=subprocess.PIPE) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise RuntimeError("the process that keeps the GPU busy did not start")
            yield
        finally:
            process.kill()


async def _check_and_measure(path: Path, decoder: str) -> dict[str, Any]:
    async with open_reader(decoder, want_planes=True, pin_memory=ON_GPU) as reader:
        index, on_gpu = await reader.index(path), any(reader.pool.on_gpu.values())
        try:
            route = reader.plan_decode(index.track)
        except InvalidRequest as refusal:
            if on_gpu:
                raise
            return {"on_gpu": False, "lacks": str(refusal)}
        indices = index.spread_evenly(32)
        reads = [
            each.frames(path, index, indices)
            for each in (reader, MediaReader(reader.pool, [REFERENCE], True))
        ]
        ours, theirs = [[host_rgb(frame, index.track) async for frame in read] for read in reads]
        worst = max(
            np.abs(a.astype(np.int16) - b).mean() for a, b in zip(ours, theirs, strict=True)
        )
        if worst > (0 if route.colour == "planes" else _MEAN_LEVELS):
            raise UserFacingError(f"a frame is a mean of {worst:.3g} levels from {REFERENCE}'s")
        if decoder not in ("auto", reads[0].decoder):
            raise UserFacingError(f"{reads[0].decoder} decoded the video")
        return {
            "on_gpu": on_gpu,
            "workers": sum(reader.pool.sizes[name] for name in route.decoders),
            "mean_difference": float(worst),
            "videos_per_second": await _videos_per_second(reader, path),
        }


async def _videos_per_second(reader: MediaReader, path: Path) -> float:
    each = 4 if ON_GPU else 1

    async def lane() -> None:
        for _ in range(each):
            index = await reader.index(path)
            async for frame in reader.frames(path, index, index.spread_evenly(64)):
                if ON_GPU:
                    torch.as_tensor(frame).cuda(non_blocking=True)

    started = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(SchedulerConfig.max_concurrent_decodes)))
    return each * SchedulerConfig.max_concurrent_decodes / (time.perf_counter() - started)
