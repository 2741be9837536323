"""Decoding on a GPU host: each decoder beside the peers, and all of them at work together."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.decode import compare, peer
from benchmarks.peers import GPU_PEERS
from benchmarks.videos import FOLDER, SECONDS, make_video
from telecine_server import limits
from telecine_server.decode.startup import open_reader

Figures = Iterator[dict[str, Any]]

ON_GPU = torch.cuda.is_available()
_LENGTHS = list(SECONDS.values()) if ON_GPU else [2]
_FRAMES = (8, 64, 768) if ON_GPU else (2,)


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
    path = make_video(FOLDER, _LENGTHS[-1], None).resolve()
    yield {"videos_per_second": asyncio.run(_videos_per_second(path, decoder))}


async def _videos_per_second(path: Path, decoder: str) -> float:
    each = 4 if ON_GPU else 1
    async with open_reader(decoder, want_planes=True, pin_memory=ON_GPU) as reader:

        async def lane() -> None:
            for _ in range(each):
                index = await reader.index(path)
                async for frame in reader.frames(path, index, index.spread_evenly(64)):
                    if ON_GPU:
                        torch.as_tensor(frame).cuda(non_blocking=True)

        started = time.perf_counter()
        await asyncio.gather(*(lane() for _ in range(limits.DECODING_AT_ONCE)))
        return each * limits.DECODING_AT_ONCE / (time.perf_counter() - started)
