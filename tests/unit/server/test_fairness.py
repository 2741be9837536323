"""Who goes first at the gates and at the tower. The tower here only records its chunks."""

import asyncio
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from telecine_media.frame_sampling import FrameSampling
from telecine_media.turns import ARRIVAL, CALLER
from telecine_server.core import (
    ImagePart,
    MediaLayout,
    MediaPath,
    MediaPlan,
    Message,
    PixelSteps,
    Request,
    VideoPart,
)
from telecine_server.encode import batcher
from telecine_server.encode.passthrough import FramePassthrough
from telecine_server.errors import OverLimit
from telecine_server.timing import Stopwatch
from tests.support.media import ball, clip, plain_index
from tests.support.scripted import ScriptedEngine, scripted_components, scripted_config

SIZE = 512, 512  # Two frames make a chunk.
STEPS = PixelSteps((SIZE,), Image.Resampling.NEAREST, (1, 1, 1), (0, 0, 0), SIZE)


class SteppedTower:
    """Each chunk of a video waits for a permit. A frame's embedding is its first pixel."""

    embedding_width, pixel_code_version = 1, 1
    config = SimpleNamespace(
        device=torch.device("cpu"), precision=SimpleNamespace(vision=torch.float32)
    )

    def __init__(self):
        self.order, self.permits = "", threading.Semaphore(0)

    def tile_pixels(self, layout):
        return 400

    def image_pixels(self, image, layout):
        return image[None]

    def encode(self, pixels, layout):
        if layout.kind == "video":
            self.order += layout.text
            assert self.permits.acquire(timeout=60)
        return pixels.flatten(1)[:, :1]

    async def reach(self, chunks):
        """Waits until this many chunks have started, and their files have queued the next."""
        async with asyncio.timeout(60):
            while len(self.order) < chunks:
                await asyncio.sleep(0.002)
        for _ in range(10):
            await asyncio.sleep(0)

    async def run_until(self, chunks):
        for count in range(max(len(self.order), 1), chunks + 1):
            await self.reach(count)
            self.permits.release()


@pytest.fixture
def tower(monkeypatch):
    monkeypatch.setattr(batcher, "runs_kernels", lambda device: False)
    return SteppedTower()


@pytest.fixture
def encoder(tower):
    return batcher.TowerBatcher(tower)


def start_video(encoder, caller, name, chunks=3):
    """Its name is also its place in the order of arrival."""

    async def frames():
        for number in range(2 * chunks):
            yield np.full((16, 16, 3), number, np.uint8)

    async def encode():
        CALLER.set(caller)
        ARRIVAL.set(ord(name))
        layout = MediaLayout("video", name, {"video": 2 * chunks}, STEPS)
        track = plain_index([0], stored_width=16, stored_height=16).track
        return await encoder.encode_video(frames(), 2 * chunks, track, layout, Stopwatch())

    return asyncio.create_task(encode())


async def test_one_callers_videos_finish_in_order(tower, encoder):
    videos = [start_video(encoder, "one", name) for name in "abcd"]
    await tower.run_until(12)
    for embeddings in await asyncio.gather(*videos):
        assert embeddings.flatten().tolist() == [0, 1, 2, 3, 4, 5]
    assert tower.order == "aaabbbcccddd"


async def test_callers_take_turns_by_chunk(tower, encoder):
    videos = [start_video(encoder, "one", name) for name in "abc"]
    await tower.reach(1)
    videos.append(start_video(encoder, "another", "x", chunks=2))
    await tower.run_until(11)
    await asyncio.gather(*videos)
    assert tower.order == "axaxabbbccc"


async def test_a_cancelled_videos_chunks_are_dropped(tower, encoder):
    first, second, third = (start_video(encoder, "one", name) for name in "abc")
    await tower.reach(1)
    second.cancel()
    await tower.run_until(6)
    await asyncio.gather(first, third)
    assert tower.order == "aaaccc"


async def test_on_a_cpu_an_image_does_not_wait_for_a_videos_chunk(tower, encoder):
    video = start_video(encoder, "one", "a", chunks=1)
    await tower.reach(1)
    image, layout = np.full((8, 8, 3), 7, np.uint8), MediaLayout("image", "", {"image": 1})
    async with asyncio.timeout(30):
        assert (await encoder.encode_image(image, layout, Stopwatch())).tolist() == [[7]]
    await tower.run_until(1)
    await video


async def test_an_image_too_large_for_the_tower_takes_no_decoders_time(tower):
    plan = MediaPlan(None, MediaLayout("image", "", {"image": 40}))
    with pytest.raises(OverLimit, match=r"has 40 tokens.*holds 10"):
        await batcher.TowerBatcher(tower, max_pixels=100).encode(plan, None, Stopwatch())


async def test_videos_that_fill_every_gate_hold_up_no_other_caller(tmp_path, monkeypatch):
    config = scripted_config(tmp_path, {"max_running_requests": 8})
    clip(tmp_path / "root/clip.mp4", 20, size=(64, 48))
    ball("red", size=(64, 64)).save(tmp_path / "root/ball.png")
    held, go_on, encode_video = [], asyncio.Event(), FramePassthrough.encode_video

    async def slowly(*arguments):
        if CALLER.get() == "filler":
            held.append(1)
            await go_on.wait()
        return await encode_video(*arguments)

    async def ask(caller, part):
        CALLER.set(caller)
        return await components.pipeline.generate(Request([Message("user", [part])]))

    def video(frames):
        return VideoPart(MediaPath("clip.mp4"), FrameSampling(frames))

    monkeypatch.setattr(FramePassthrough, "encode_video", slowly)
    async with scripted_components(config, ScriptedEngine()) as components, asyncio.timeout(60):
        fillers = asyncio.gather(*(ask("filler", video(frames)) for frames in range(2, 12)))
        while len(held) < config.scheduler.max_concurrent_decodes:
            await asyncio.sleep(0.002)
        assert (await ask("another", ImagePart(MediaPath("ball.png")))).text == "A"
        assert (await ask("another", video(1))).text == "A"
        assert len(held) == config.scheduler.max_concurrent_decodes
        go_on.set()
        await fillers


async def test_a_gpus_chunk_holds_as_many_small_frames_as_fit(tower, monkeypatch):
    async def frames():
        for number in range(768):
            yield np.full((16, 16, 3), number % 256, np.uint8)

    def encode(pixels, layout):
        chunks.append(len(pixels))
        return pixels.flatten(1)[:, :1]

    monkeypatch.setitem(batcher._PIXELS_PER_CHUNK, "cpu", batcher._PIXELS_PER_CHUNK["cuda"])
    size, chunks, tower.encode = (128, 256), [], encode  # Qwen3-VL's, for 768 frames of 16:9.
    layout = MediaLayout(
        "video", "", {"video": 768}, steps=replace(STEPS, sizes=(size,), patch=size)
    )
    track = plain_index([0], stored_width=16, stored_height=16).track
    tokens = await batcher.TowerBatcher(tower).encode_video(
        frames(), 768, track, layout, Stopwatch()
    )
    assert chunks == [256] * 3
    assert tokens.flatten().tolist() == [*range(256)] * 3
