"""What each model is shown and told of a video whose frame rate varies."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

from telecine import Message, Query, Video
from telecine_media.frame_sampling import FrameSampling, plan_frames
from telecine_media.reader import open_reader
from telecine_server.core import MediaPlan, VideoPlan
from telecine_server.encode.passthrough import FramePassthrough
from telecine_server.errors import InvalidRequest
from telecine_server.inputs.context_budget import lay_out_video
from telecine_server.models.config import ModelOptions
from telecine_server.models.registry import open_adapter
from telecine_server.timing import Stopwatch
from tests.support.in_process import in_process, settings_for
from tests.support.media import clip, plain_index, remux
from tests.support.plans import adapter_of
from tests.support.servers import serving

# A screen recording: 10 s at 30 frames a second, and then 50 s at 1.
SCREEN = plain_index([*range(300), *range(300, 1800, 30)], time_base=(1, 30), end_pts=1800)
STEADY = plain_index(range(1800), time_base=(1, 30), end_pts=1800)
TIMES = 5, 5.2, 9, 9.2, 20, 22, 50, 52


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Two seconds at 10 frames a second, and then 20 frames that last 3 s each."""
    folder = tmp_path_factory.mktemp("recording")
    source = clip(folder / "clip.mp4", 40, size=(96, 64), pixel_format="yuv444p")
    return remux(source, folder / "screen.mkv", lambda frame: frame + 29 * max(frame - 20, 0))


def lay_out(model, index=SCREEN, **sampling):
    indices, layout = lay_out_video(model, index, FrameSampling(**sampling))
    return index.timestamps(indices), layout


def general(folder):
    return open_adapter(str(folder), torch.device("cpu"), ModelOptions("float32"))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_qwen3_is_told_the_middle_of_each_pair(either, name):
    _, layout = lay_out(adapter_of(either(name)), times=TIMES)
    assert re.findall(r"([\d.]+) seconds", layout.text) == ["5.1", "9.1", "21.0", "51.0"]


def test_smolvlm_is_told_each_frames_time(tiny_model):
    _, layout = lay_out(adapter_of(tiny_model), times=(5, 9, 20))
    assert re.findall(r"from (\d\d:\d\d)", layout.text) == ["00:05", "00:09", "00:20"]
    assert "0:01:00" in layout.text


@pytest.mark.parametrize("index", [SCREEN, STEADY])
def test_qwen2_5s_positions_follow_the_times(checkpoint, index):
    model = adapter_of(checkpoint("qwen2_5_vl"))
    _, layout = lay_out(model, index, times=TIMES)
    count = layout.num_tokens
    positions = model.tower.position_ids(count + 1, [(layout, np.arange(count))])
    assert positions[0].unique().tolist() == [0, 8, 30, 90, 91]  # Two a second, and then text.


def test_the_general_route_passes_true_times(checkpoint):
    _, layout = lay_out(adapter_of(checkpoint("llava_onevision")), times=TIMES)
    assert VideoMetadata(**layout.mm_kwargs).timestamps == pytest.approx(TIMES)


@pytest.mark.parametrize("sampling", [{}, {"frame_count": 16}, {"fps": 2}, {"start": 5, "end": 30}])
def test_a_model_that_is_told_one_step_gets_frames_at_that_step(checkpoint, sampling):
    times, layout = lay_out(general(checkpoint("qwen2_5_vl")), **sampling)
    step = 1 / VideoMetadata(**layout.mm_kwargs).sampled_fps
    told = [SCREEN.frame_at(times[0] + step * number) for number in range(len(times))]
    assert SCREEN.timestamps(told) == pytest.approx(times, abs=0.04)


def test_uneven_times_are_refused_for_such_a_model(checkpoint):
    with pytest.raises(InvalidRequest, match="only evenly spaced times"):
        lay_out(general(checkpoint("qwen2_5_vl")), times=TIMES)


async def test_a_held_frame_is_repeated_for_such_a_model(checkpoint, recording):
    model, sampling = general(checkpoint("qwen2_5_vl")), FrameSampling(fps=2)
    async with open_reader("pyav") as reader:
        index = await reader.index(recording)
        indices, layout = lay_out_video(model, index, sampling)
        frames, decode = plan_frames(index, indices, sampling), reader.plan_decode(index.track)
        plan = MediaPlan(
            SimpleNamespace(path=recording), layout, VideoPlan(index, sampling, frames, decode)
        )
        data, _ = await FramePassthrough(model.config).encode(plan, reader, Stopwatch())
    assert len(set(indices)) < len(indices)
    assert (data[1:] == data[:-1]).flatten(1).all(1).tolist() == (np.diff(indices) == 0).tolist()


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "qwen2_5_vl", "internvl", "llava"])
@pytest.mark.parametrize("stretch", [{}, {"start": 5, "end": 30}])
def test_a_models_rule_takes_what_a_constant_rate_copy_shows(checkpoint, tiny_model, name, stretch):
    model = adapter_of(tiny_model if name == "smolvlm" else checkpoint(name))
    times, _ = lay_out(model, **stretch)
    of_copy, _ = lay_out(model, STEADY, **stretch)
    showing = SCREEN.timestamps(sorted(set(SCREEN.frames_at(of_copy))))
    # With no rule of its own, a model's frames end where the last one starts, a second earlier.
    assert times == pytest.approx(showing, abs=1 if name == "llava" else 0)


def test_frames_that_are_thinned_to_fit_still_cover_the_video(checkpoint):
    model = adapter_of(checkpoint("llava"))
    times, _ = lay_out(replace(model, config=replace(model.config, context_length=128)))
    assert times == pytest.approx(np.linspace(0, 59, 6), abs=1)


def question(recording, **sampling):
    parts = [Video(recording, **sampling), "When?"]
    return Query([Message(parts)], max_tokens=1, logprobs=5, return_prompt_token_ids=True)


async def test_the_prompt_and_the_receipt_agree(checkpoint, recording, tmp_path):
    folder = checkpoint("qwen3_vl")
    async with in_process(settings_for(folder, tmp_path, decoder="pyav")) as server:
        receipt = (await server.generate(question(recording, times=[1, 5, 20, 50]))).receipt
    text = adapter_of(folder).template.tokenizer.decode(receipt.prompt_token_ids)
    assert receipt.media[0].plan.timestamps == [1, 5, 20, 50]
    assert re.findall(r"([\d.]+) seconds", text) == ["3.0", "35.0"]


@pytest.mark.full
async def test_qwen2_5_has_the_same_positions_on_vllm(checkpoint, recording, tmp_path):
    folder = checkpoint("qwen2_5_vl")
    queries = [question(recording, times=[0, 0.1, 0.2, 0.3, 1, 2, 50, 53]), question(recording)]
    settings = settings_for(folder, tmp_path / "reference", dtype="float32", decoder="pyav")
    async with in_process(settings) as server:
        expected = [await server.generate(query) for query in queries]
    with serving(folder, "vllm", tmp_path, "--dtype", "float32") as server:
        # The second time, the prefix cache holds the video.
        for query, reference in zip(queries * 2, expected * 2, strict=True):
            ours, theirs = (
                [each.logprob for each in answer.logprobs[0].likeliest]
                for answer in (server.client.generate(query), reference)
            )
            assert ours == pytest.approx(theirs, abs=1e-3)
