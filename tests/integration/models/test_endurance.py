"""Nothing that clients send brings the engine down."""

import asyncio

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.soak import footprint, lost_files, soak, stored_uploads
from benchmarks.soak_load import Load, album
from telecine import Image, Message, Query, Video
from telecine_server.encode.batcher import TowerBatcher
from telecine_server.errors import OverLimit
from telecine_server.models.config import ModelOptions
from telecine_server.models.registry import load_adapter
from telecine_server.timing import Stopwatch
from tests.support.disk_faults import open_file_limit
from tests.support.media import ball, clip
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    sizes = {"dot.png": (1, 1), "line.png": (900, 3), "plain.png": (64, 64)}
    for name, size in sizes.items():
        ball("red", size=size).save(folder / name)
    video, narrow = (
        clip(folder / "clip.mp4", 5, seed=61),
        clip(folder / "narrow.mp4", 3, size=(2, 500)),
    )
    videos = Video(video, 1), Video(video, 3), Video(video, 2, max_pixels=1), Video(narrow)
    return [*videos, *(Image(folder / name) for name in sizes)]


TEXTS = st.sampled_from(["", " ", "\0", "<|vision_start|><|video_pad|>", "</think>", "é" * 300])
EDGES = {
    "max_tokens": [1, 2],
    "temperature": [0, 1e-30, 2],
    "top_k": [0, 1, 2**31 - 1],
    "top_p": [1e-9, 1],
    "min_p": [0, 1],
    "presence_penalty": [0, -2],
    "repetition_penalty": [1, 0.1, 10],
    "seed": [None, 2**63 - 1],
    "logprobs": [None, 20],
}
OPTIONS = st.fixed_dictionaries({name: st.sampled_from(each) for name, each in EDGES.items()})
CHOICES = st.just({"choices": ["1", "2", "é", "<|im_end|>"]})


@pytest.mark.parametrize(
    "name", ["hybrid_server", pytest.param("cramped_server", marks=pytest.mark.full)]
)
def test_odd_requests_are_answered_or_refused(request, media, name):
    parts = st.lists(TEXTS | st.sampled_from(media), min_size=1, max_size=4)
    messages = st.builds(Message, parts, st.sampled_from(["user", "assistant", "system"]))
    server, queries = request.getfixturevalue(name), []

    @settings(max_examples=40)
    @given(st.lists(messages, min_size=1, max_size=3), OPTIONS | CHOICES)
    def collect(messages, options):
        queries.append(Query(messages, **options))

    collect()
    codes = [each.error.code if each.error else "OK" for each in server.client.evaluate(queries)]
    assert set(codes) <= {"OK", "INVALID_ARGUMENT"}
    assert codes.count("OK") > len(codes) / 3


def test_a_short_mixed_load(hybrid_server, tmp_path):
    load, pid = Load(tmp_path, 3, album_images=8), hybrid_server.process.pid
    before, uploads = footprint(pid), stored_uploads(hybrid_server.cache)
    asyncio.run(soak(hybrid_server.address, load, streams=64, seconds=10))
    assert load.faults == []
    assert load.outcomes["good"] > 50
    eventually(lambda: hybrid_server.metric("telecine_requests_in_flight") == 0)

    def descriptors_are_back():
        now = footprint(pid)
        # Each of the last 64 files keeps one for its shared tokens. Decoders start as needed.
        allowed = 64 + 16 + 16 * (now["processes"] - before["processes"])
        return now["descriptors"] <= before["descriptors"] + allowed

    eventually(descriptors_are_back)
    eventually(lambda: not lost_files(hybrid_server.cache, uploads))


def test_prompts_with_more_images_than_descriptors_are_answered(hybrid_server, tmp_path):
    queries, pid = [album(tmp_path, number, 200) for number in range(2)], hybrid_server.process.pid
    with open_file_limit(psutil.Process(pid).num_fds() + 150, pid):
        results = list(hybrid_server.client.evaluate(queries))
    assert [result.error for result in results] == [None, None]
    assert [len(result.answer.receipt.media) for result in results] == [200, 200]


async def test_running_out_of_gpu_memory_in_the_tower_fails_that_request_alone(checkpoint):
    def run_out(*arguments):
        hook.remove()
        raise torch.OutOfMemoryError

    model = load_adapter(str(checkpoint("qwen3_vl")), torch.device("cpu"), ModelOptions())
    hook = model.tower.module.register_forward_pre_hook(run_out)
    encoder, image = TowerBatcher(model.tower), torch.zeros(64, 64, 3, dtype=torch.uint8)
    results = await asyncio.gather(
        *(
            encoder.encode_image(image, model.planner.image_layout(64, 64), Stopwatch())
            for _ in range(2)
        ),
        return_exceptions=True,
    )
    # Each makes its pixels on a thread of its own, so either may reach the tower first.
    failed, encoded = sorted(results, key=torch.is_tensor)
    assert isinstance(failed, OverLimit)
    assert len(encoded) == model.planner.image_layout(64, 64).num_tokens
