"""With no options, any video fits the model's own context."""

import itertools
import json
import shutil
from dataclasses import replace
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from telecine import Video
from telecine_media.backends.pyav.write import write_video
from telecine_media.limits import MAX_FRAMES
from telecine_server.config import MAX_KEPT_FRAME_BYTES
from telecine_server.errors import InvalidRequest
from telecine_server.models.adapter import ModelAdapter
from tests.support.media import ball
from tests.support.plans import adapter_of, draft_of, lay_out
from tests.support.servers import serving
from tests.support.tiny_families import ARCHITECTURES


def prompt_length(model, layout):
    return draft_of(model, [("user", [layout, "What happens in the video?"])]).length


@pytest.fixture(scope="module")
def with_context(checkpoint, tmp_path_factory):
    @cache
    def load(name, context, **rope):
        folder = shutil.copytree(checkpoint(name), tmp_path_factory.mktemp(name) / "model")
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text["max_position_embeddings"] = context
        text["rope_parameters"] |= rope
        (folder / "config.json").write_text(json.dumps(config))
        return adapter_of(folder)

    return load


@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - {"gemma2"}))
def test_an_hour_of_1080p_fits(checkpoint, name):
    model = adapter_of(checkpoint(name))
    layout, plan = lay_out(model)
    assert prompt_length(model, layout) + 256 <= model.config.context_length
    assert len(plan.frames.frame_indices) == (768 if name.startswith("qwen") else 32)


def test_an_hour_of_1080p_fits_smolvlm(tiny_model):
    model = adapter_of(tiny_model)
    layout, plan = lay_out(model)
    assert prompt_length(model, layout) + 256 <= model.config.context_length == 8192
    assert len(plan.frames.frame_indices) == 64


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_qwen3s_hour_of_1080p_is_under_16000_tokens_with_its_timestamps(published, name):
    model = adapter_of(published(name))
    layout, _ = lay_out(model)
    assert layout.num_tokens + 384 * 8 < prompt_length(model, layout) < 16000 - 256


def test_qwen2_5_gets_its_papers_budget(either):
    layout, plan = lay_out(adapter_of(either("qwen2_5_vl")))
    assert (len(plan.frames.frame_indices), layout.num_tokens) == (768, 384 * 6 * 10)


@settings(max_examples=30)
@given(st.integers(1, 4096), st.integers(300, 4000), st.integers(300, 2200))
def test_qwen2_5_shrinks_frames_only_to_keep_its_budget(checkpoint, frames, width, height):
    def layout(**options):
        model = adapter_of(checkpoint("qwen2_5_vl"), **options)
        return lay_out(model, 500, (width, height), frame_count=frames)[0]

    budgeted, plain = layout(), layout(cap_pixels_per_frame=False)
    assert budgeted.num_tokens <= 24576
    assert (budgeted.steps == plain.steps) == (plain.num_tokens <= 24576)


@pytest.mark.parametrize(
    ("options", "pairs", "tokens_a_pair"),
    [
        ({"max_frames": 64}, 32, 20 * 36),
        ({"max_pixels": 360 * 420}, 384, 10 * 18),
        ({"min_pixels": 128 * 28**2}, 384, 8 * 15),
        ({"max_video_tokens": 8192}, 384, 3 * 5),
        ({"cap_pixels_per_frame": True}, 384, 12 * 23),
        ({"cap_pixels_per_frame": False}, 384, 39 * 69),
    ],
)
def test_options_override_qwen2_5s_budget(checkpoint, options, pairs, tokens_a_pair):
    layout, _ = lay_out(adapter_of(checkpoint("qwen2_5_vl"), **options))
    assert layout.num_tokens == pairs * tokens_a_pair


@settings(max_examples=25)
@given(
    st.sampled_from(["llava", "llava_next_video", "llava_onevision", "internvl", "qwen2_5_vl"]),
    st.integers(1, 7200),
    st.sampled_from([(320, 240), (720, 1280)]),
)
def test_a_short_context_gets_the_most_frames_that_fit(with_context, name, seconds, size):
    model = with_context(name, 400)
    layout, plan = lay_out(model, seconds, size)
    assert prompt_length(model, layout) < 400
    count, usual = len(plan.frames.frame_indices), len(set(model.planner.pick_frames(plan.index)))
    if count < usual:
        more, _ = lay_out(model, seconds, size, frame_count=count + 1)
        assert model.template.count_tokens(layout) <= 300 < model.template.count_tokens(more)
        assert plan.frames.timestamps[-1] > 0.8 * seconds


def test_frames_that_a_query_asks_for_are_never_dropped(with_context):
    model = with_context("llava", 400)
    for sampling in {"frame_count": 40}, {"fps": 1}, {"times": range(40)}:
        assert len(lay_out(model, 40, **sampling)[1].frames.frame_indices) == 40
    assert len(lay_out(model, 40)[1].frames.frame_indices) == 300 // 16


@pytest.mark.parametrize(("fps", "size"), [(1, (1920, 1080)), (2, (320, 240))])
def test_a_rule_with_no_upper_limit_keeps_within_the_servers(checkpoint, fps, size):
    """As in Kimi's and MiniMax's processors. These are over 8 GiB, and over 4,096 frames."""
    model = adapter_of.__wrapped__(checkpoint("llava_onevision"))
    model.planner.video_processor.fps = fps
    config = replace(model.config, context_length=262144)
    model = ModelAdapter(config, replace(model.planner, config=config))
    count = len(lay_out(model, 3600, size)[1].frames.frame_indices)
    assert count == min(MAX_KEPT_FRAME_BYTES // (size[0] * size[1] * 3), MAX_FRAMES)
    with pytest.raises(InvalidRequest, match="no frame lies"):
        lay_out(model, 10, start=20)


def test_a_context_that_rope_scaling_lengthens_keeps_its_frames(with_context):
    model = with_context("llava", 400, rope_type="linear", factor=2.5)
    assert len(lay_out(model)[1].frames.frame_indices) == 32


@pytest.mark.full
def test_a_server_answers_about_an_hour_of_1080p(checkpoint, tmp_path):
    pictures = itertools.repeat(np.asarray(ball("red", 900, (1920, 1080))), 800)
    write_video(tmp_path / "hour.mp4", pictures, Fraction(2, 9), options={"preset": "ultrafast"})
    with serving(checkpoint("qwen2_5_vl"), "transformers", tmp_path) as server:
        answer = server.client.ask(Video(tmp_path / "hour.mp4"), "What happens?", max_tokens=2)
    (video,) = answer.receipt.media
    assert (video.plan.duration_seconds, len(video.plan.frame_indices)) == (3600, 768)
    assert (video.visual_tokens, answer.receipt.generated_tokens) == (23040, 2)
