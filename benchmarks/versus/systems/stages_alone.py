"""The time that telecine's decoder, tower and engine need, each with the machine to itself."""

import asyncio
import multiprocessing
import time
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.versus.systems.telecine_serve import Telecine
from benchmarks.versus.work import Job, Outcome, Setup
from telecine import Client, Video


def stages_alone(server: Telecine, job: Job) -> Outcome:
    """The server has the job's visual tokens on disk, which leaves it only the engine's work."""
    with Client(server.address) as client:
        for item in job.items:
            client.plan(Video(item.file, job.frames))
    engine = server.answer(job)
    # In a process of its own, which gives the GPU's memory back.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        stages = process.submit(_decode_then_encode, server.setup, job).result()
    stages["engine_seconds"] = engine.seconds
    # Indexing, resizing and the rest are reported, and count against telecine.
    needed = sum(stages[f"{stage}_seconds"] for stage in ("decoder", "tower", "engine"))
    return replace(engine, seconds=needed, details=stages)


def _decode_then_encode(setup: Setup, job: Job) -> dict[str, float]:
    return asyncio.run(_timed_stages(setup, job))


async def _timed_stages(setup: Setup, job: Job) -> dict[str, float]:
    from telecine_media.frame_sampling import FrameSampling
    from telecine_media.reader import open_reader
    from telecine_server.device import choose_device
    from telecine_server.encode.batcher import TowerBatcher, runs_kernels
    from telecine_server.inputs.planner import plan_video
    from telecine_server.models.config import ModelOptions
    from telecine_server.models.registry import load_adapter
    from telecine_server.timing import Stopwatch

    device = choose_device()
    model = load_adapter(setup.model, device, ModelOptions(setup.dtype))
    encoder, stopwatch = TowerBatcher(model.tower), Stopwatch()

    async with open_reader("auto", runs_kernels(device), device.type == "cuda") as reader:

        async def run(file: Path, count: int | None, stopwatch: Stopwatch) -> None:
            index = await reader.index(file)
            layout, plan = plan_video(model, reader, index, FrameSampling(count))
            read = reader.frames(file, index, plan.frames.frame_indices, plan.decode)
            started = time.perf_counter()
            frames = [frame async for frame in read]
            stopwatch.add("decode", time.perf_counter() - started)
            await encoder.encode_video(
                _in_turn(frames), len(frames), index.track, layout, stopwatch
            )

        await run(job.items[0].file, 2, Stopwatch())  # Warms up.
        for item in job.items:
            await run(item.file, job.frames, stopwatch)
    names = {"decode": "decoder", "pixels": "pixels", "encode": "tower"}
    return {f"{name}_seconds": stopwatch.seconds[stage] for stage, name in names.items()}


async def _in_turn(frames: Iterable[Any]) -> AsyncIterator[Any]:
    for frame in frames:
        yield frame
