"""Each family's CUDA branches give the CPU path's answers, and a device mismatch is caught."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from telecine import Image, Message, Query, Video
from telecine_server.models.registry import FAST_ROUTE
from tests.support import cuda_jobs
from tests.support.cuda_stand_in.events import TO_DEVICE, TO_HOST
from tests.support.in_process import settings_for
from tests.support.media import ball, clip

ON_GPU = torch.cuda.is_available()
FAST = sorted(FAST_ROUTE.keys() - {"smolvlm"})


@pytest.fixture(scope="module")
def queries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    ball("red", size=(300, 130)).save(folder / "ball.png")
    video = Video(clip(folder / "clip.mp4", 20), frames=4)
    parts = [video, "What happens?"], [video, "Why?"], [Image(folder / "ball.png"), "What is it?"]
    return [Query([Message(each)], max_tokens=1, logprobs=20) for each in parts]


def likeliest(answer):
    return {token.token_id: token.logprob for token in answer.logprobs[0].likeliest}


def assert_same_scores(answers, expected):
    for ours, theirs in zip(map(likeliest, answers), map(likeliest, expected), strict=True):
        best = [*theirs][:5]
        assert [ours[token] for token in best] == pytest.approx(
            [theirs[token] for token in best], abs=0.02
        )


@pytest.mark.parametrize(
    "name",
    [*FAST, pytest.param("smolvlm", marks=pytest.mark.skipif(ON_GPU, reason="needs the hub"))],
)
def test_the_fast_route(on_cuda, checkpoint, queries, tmp_path, request, name):
    model = request.getfixturevalue("tiny_model") if name == "smolvlm" else checkpoint(name)
    settings = settings_for(model, tmp_path, dtype="float32")
    info, answers, _ = on_cuda(cuda_jobs.answers, settings, queries)
    assert info.device != "cpu"
    assert [each.receipt.media[0].visual_cache for each in answers] == ["miss", "device", "miss"]
    assert_same_scores(answers, cuda_jobs.answers_on_cpu(settings, queries))


def test_the_general_route(on_cuda, checkpoint, queries, tmp_path):
    settings = settings_for(checkpoint("llava_onevision"), tmp_path)
    queries = [replace(query, logprobs=0) for query in queries]
    _, answers, _ = on_cuda(cuda_jobs.answers, settings, queries, start_engine=cuda_jobs.VisualSums)
    expected = cuda_jobs.answers_on_cpu(settings, queries, start_engine=cuda_jobs.VisualSums)
    assert answers[1].receipt.media[0].visual_cache == "device"
    assert [each.logprobs[0].logprob for each in answers] == pytest.approx(
        [each.logprobs[0].logprob for each in expected], rel=0.01
    )


def test_the_text_route(on_cuda, checkpoint, tmp_path):
    settings = settings_for(checkpoint("gemma2"), tmp_path, dtype="float32")
    queries = [Query([Message("What happens?")], max_tokens=2, logprobs=20)]
    _, answers, _ = on_cuda(cuda_jobs.answers, settings, queries)
    assert_same_scores(answers, cuda_jobs.answers_on_cpu(settings, queries))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "qwen2_5_vl"])
def test_a_bfloat16_checkpoint_runs_in_bfloat16(on_cuda, checkpoint, queries, tmp_path, name):
    settings = settings_for(checkpoint(name), tmp_path)
    info, (answer,), _ = on_cuda(cuda_jobs.answers, settings, queries[:1])
    assert (info.dtype, info.vision_dtype) == ("bfloat16", "bfloat16")
    assert answer.logprobs[0].logprob < 0


@pytest.mark.parametrize("fault", cuda_jobs.FAULTS)
def test_a_planted_device_mismatch_fails(on_cuda, checkpoint, queries, tmp_path, fault):
    settings = settings_for(checkpoint("qwen3_vl"), tmp_path)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"(?i)device|cpu tensor"):
        on_cuda(cuda_jobs.answers, settings, queries[:1], fault)


@pytest.mark.skipif(ON_GPU, reason="only the stand-in counts copies")
def test_each_frame_and_token_crosses_once(on_cuda, checkpoint, queries, tmp_path):
    settings = settings_for(checkpoint("qwen3_vl"), tmp_path, engine="vllm")
    _, answers, (cold, warm) = on_cuda(
        cuda_jobs.answers, settings, queries[:2], start_engine=cuda_jobs.VisualSums
    )
    ours = [event for event in cold if event.where.startswith(("encode/batcher", "encode/tower"))]
    uploads = [event for event in ours if event.kind == TO_DEVICE]
    assert [(each.nbytes, each.blocking) for each in uploads] == [(192 * 160 * 3 // 2, False)] * 4
    tokens = answers[0].receipt.media[0].visual_tokens
    assert [each.nbytes for each in ours if each.kind == TO_HOST] == [tokens * 3 * 128 * 2]
    assert not warm
    assert answers[1].receipt.media[0].visual_cache == "host"


@pytest.mark.skipif(ON_GPU, reason="only the stand-in counts copies")
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl"])
def test_the_towers_thread_never_waits_for_the_gpu(on_cuda, checkpoint, queries, tmp_path, name):
    settings = settings_for(checkpoint(name), tmp_path, engine="vllm")
    *_, (cold,) = on_cuda(
        cuda_jobs.answers, settings, queries[:1], start_engine=cuda_jobs.VisualSums
    )
    waits = {event.where.partition(":")[0] for event in cold if event.blocking}
    # The download has a thread of its own, and a frame size's resize is planned once.
    assert waits == {"encode/tower_run.py", "encode/device_pixels.py"}


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "qwen2_5_vl"])
def test_the_fused_tower_gives_transformers_tokens(on_cuda, checkpoint, name):
    grids = [(1, 2, 2), (3, 10, 18), (1, 20, 6)]
    for ours, theirs in on_cuda(cuda_jobs.fused_and_plain_tokens, checkpoint(name), grids):
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
