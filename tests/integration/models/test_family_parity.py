"""Token ids and log-probabilities against plain transformers, for each family and route."""

import os
from dataclasses import replace

import pytest
import torch

from telecine import Image, Message, Query, RequestError
from telecine_server.models import qwen3_vl
from tests.support.family_cases import assert_matches, assert_parity
from tests.support.in_process import in_process, settings_for
from tests.support.servers import assert_refused, serving, telecine

# In float32. The pixel kernel does not round to 8 bits after resizing, as the processors do.
TOLERANCE = 0.02
BFLOAT16_TOLERANCE = 0.15  # Which is all that vLLM runs Qwen3.5 in, on a CPU.


def full(*names):
    return [pytest.param(name, marks=pytest.mark.full) for name in names]


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        "qwen2_5_vl",
        "internvl",
        *full("qwen3_vl", "gemma2", "qwen3_5_moe", "qwen3_vl_moe", "qwen4_exp"),
    ],
)
def test_on_transformers(checkpoint, cases, tmp_path, name):
    with serving(checkpoint(name), "transformers", tmp_path, "--dtype", "float32") as server:
        assert_parity(server, cases(name), 1e-3)


def test_qwen3_5_on_vllm(hybrid_server, cases):
    assert assert_parity(hybrid_server, cases("qwen3_5"), BFLOAT16_TOLERANCE) == "triton"


def test_qwen3_vl_on_vllm(cramped_server, cases):
    assert assert_parity(cramped_server, cases("qwen3_vl"), TOLERANCE) == "triton"


@pytest.mark.parametrize(
    "option", ["--sampler=vllm", *full('--vllm-option=watermark_config={"key":1}')]
)
def test_internvl_on_vllm_with_the_kernels_turned_off(checkpoint, cases, tmp_path, option):
    options = "--dtype", "float32", option
    with serving(checkpoint("internvl"), "vllm", tmp_path, *options) as server:
        assert assert_parity(server, cases("internvl"), TOLERANCE) == "vllm"
        assert server.metric("telecine_sampled_tokens_total", sampler="triton") == 0
        assert '"key"' not in str(server.client.info().options)


@pytest.mark.parametrize("name", full("qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe"))
def test_the_other_families_on_vllm(checkpoint, cases, tmp_path, name):
    dtype, tolerance = ("auto", BFLOAT16_TOLERANCE) if "3_5" in name else ("float32", TOLERANCE)
    with serving(checkpoint(name), "vllm", tmp_path, "--dtype", dtype) as server:
        assert assert_parity(server, cases(name), tolerance) == "triton"


@pytest.mark.parametrize("name", ["llava_onevision", *full("llava", "llava_next_video", "gemma3")])
def test_the_general_route_decodes_each_file_once(checkpoint, cases, tmp_path, name):
    with serving(checkpoint(name), "vllm", tmp_path, "--dtype", "float32") as server:
        assert assert_parity(server, cases(name), 1e-3) == "triton"
        assert server.metric("telecine_decodes_total", decoder="pyav") == 1
        assert ("video" in server.client.info().modalities) == (name[:6] == "llava_")

        video = cases(name)["video"][0].messages[0].parts[0]
        typed = server.client.ask(video, "<image><video><start_of_image><|im_end|>", max_tokens=1)
        assert typed.receipt.cached_prompt_tokens > 0
        with pytest.raises(RequestError, match="too long"):
            server.client.ask(replace(video, frames=8), "a " * 40000)
        assert server.metric("telecine_decodes_total", decoder="pyav") == 1


@pytest.mark.full
def test_a_text_model_with_a_soft_capped_head_goes_to_vllms_sampler(checkpoint, cases, tmp_path):
    with serving(checkpoint("gemma2"), "vllm", tmp_path) as server:
        assert assert_parity(server, cases("gemma2"), 1e-3) == "vllm"


def test_a_real_text_model_answers_and_refuses_pictures(cases, tmp_path):
    image = next(p for p in cases("qwen3_vl")["image"][0].messages[0].parts if isinstance(p, Image))
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct", "transformers", tmp_path) as server:
        assert "Paris" in server.client.ask("What is the capital of France?", max_tokens=10).text
        info = server.client.info()
        assert (info.modalities, len(info.model_revision)) == ([], 40)
        with pytest.raises(RequestError, match="takes no images"):
            server.client.generate(Query([Message([image, "What is it?"])]))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llava", ["--engine", "transformers"], "a llava model needs the vllm engine"),
        ("qwen3_vl", ["--video-option", "frame_rate=2"], "no setting 'frame_rate'"),
        ("qwen3_vl", ["--vllm-option", "speed=9"], "no engine option 'speed'"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(checkpoint, tmp_path, name, options, cause):
    free = "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--cache-dir", tmp_path
    run = telecine("serve", checkpoint(name), *free, *options)
    assert "Traceback" not in run.stderr
    run.stderr = run.stderr.splitlines()[-1]
    assert_refused(run, cause)


def flat_positions(patch):
    patch.setattr(qwen3_vl.Qwen3VLTower, "position_ids", lambda *arguments: None)


def late_timestamps(patch):
    original = qwen3_vl.video_metadata
    patch.setattr(
        qwen3_vl, "video_metadata", lambda index, at: original(index, [n + 1 for n in at])
    )


def no_deepstack(patch):
    original = qwen3_vl.Qwen3VLTower.encode

    def encode(*arguments):
        return original(*arguments) * (torch.arange(3 * 128) < 128)

    patch.setattr(qwen3_vl.Qwen3VLTower, "encode", encode)


@pytest.mark.parametrize("fault", [None, flat_positions, late_timestamps, no_deepstack])
async def test_the_comparison_notices_each_fault(checkpoint, cases, tmp_path, monkeypatch, fault):
    query, expected = cases("qwen3_vl")["video"]
    monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "0")
    if fault:
        fault(monkeypatch)
    settings = settings_for(checkpoint("qwen3_vl"), tmp_path, dtype="float32", decoder="pyav")
    async with in_process(settings) as server:
        answer = await server.generate(query)
    if fault:
        with pytest.raises(AssertionError):
            assert_matches(answer, expected, BFLOAT16_TOLERANCE)
    else:
        assert_matches(answer, expected, 1e-3)
