"""How busy decoding and pixels keep a tower of Qwen3-VL-8B's size, on random weights."""

import asyncio
import tempfile
from contextlib import aclosing
from pathlib import Path
from typing import Any

import transformers

from benchmarks.gpu_kernels import DEVICE, ON_GPU, Figures
from benchmarks.videos import FOLDER, SECONDS, make_video
from telecine_media.reader import open_reader
from telecine_server.config import SchedulerConfig
from telecine_server.encode.batcher import TowerBatcher, runs_kernels
from telecine_server.models.adapter import ModelAdapter
from telecine_server.models.config import ModelOptions
from telecine_server.models.registry import load_adapter
from telecine_server.timing import Stopwatch
from tests.support.tiny_families import qwen, rope, write_checkpoint

_TOWER_OF_8B = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "out_hidden_size": 4096,
    "deepstack_visual_indexes": [8, 16, 24],
}
_FRAMES, _ROUNDS = (64, 3) if ON_GPU else (2, 1)


def tower_busy() -> Figures:
    vision = _TOWER_OF_8B if ON_GPU else {"deepstack_visual_indexes": [0]}
    options = ModelOptions(
        video={} if ON_GPU else {"size": {"shortest_edge": 4096, "longest_edge": 8192}}
    )
    with tempfile.TemporaryDirectory() as folder:
        parts = qwen(transformers.Qwen3VLConfig, rope([12, 10, 10]), vision)
        model = load_adapter(str(write_checkpoint(*parts, Path(folder))), DEVICE, options)
        for seconds in SECONDS.values() if ON_GPU else [2]:
            path = make_video(FOLDER, seconds, None).resolve()
            yield {"video_seconds": seconds, **asyncio.run(_measure(model, path))}


async def _measure(model: ModelAdapter, path: Path) -> dict[str, Any]:
    """With as many videos at once as the server takes, and no cache."""
    encoder = TowerBatcher(model.tower)
    async with open_reader("auto", runs_kernels(DEVICE), ON_GPU) as reader:

        async def lane(stopwatch: Stopwatch, videos: int) -> None:
            for _ in range(videos):
                index = await reader.index(path)
                track, indices = index.track, index.spread_evenly(_FRAMES)
                size = track.height, track.width
                layout = await asyncio.to_thread(model.planner.video_layout, index, indices, size)
                async with aclosing(aiter(reader.frames(path, index, indices))) as frames:
                    await encoder.encode_video(frames, _FRAMES, track, layout, stopwatch)

        if ON_GPU:
            await lane(Stopwatch(), 1)  # Compiles the kernels.
        stopwatch, lanes = Stopwatch(), SchedulerConfig.max_concurrent_decodes if ON_GPU else 1
        await asyncio.gather(*(lane(stopwatch, _ROUNDS) for _ in range(lanes)))
        seconds = stopwatch.elapsed
    return {
        "videos_per_second": lanes * _ROUNDS / seconds,
        "tower_share": stopwatch.seconds["encode"] / seconds,
        "pixels_share": stopwatch.seconds["pixels"] / seconds,
        "target_tower_share": 0.9,
    }
