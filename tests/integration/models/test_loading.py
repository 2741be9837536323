"""What an adapter makes of a checkpoint and of a video's metadata, with no engine."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save_file

from telecine_server.core import MediaPlan
from telecine_server.encode.passthrough import FramePassthrough
from telecine_server.errors import CannotStart
from tests.support.media import plain_index
from tests.support.plans import adapter_of, prompt_of

FAST = "qwen4_exp", "qwen3_5", "qwen3_vl", "qwen2_5_vl", "internvl"


def index_of(count):
    return plain_index([10 * number for number in range(count)])


def changed(source, folder, change):
    shutil.copytree(source, folder)
    weights = load((source / "model.safetensors").read_bytes())
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", FAST)
def test_the_cache_key_covers_each_vision_weight_and_no_other(checkpoint, tmp_path, name):
    def is_vision(weight):
        return any(word in weight for word in ("visual", "vision", "projector"))

    def only_the_tower(weights):
        for weight in [weight for weight in weights if not is_vision(weight)]:
            del weights[weight]

    source = checkpoint(name)
    original = adapter_of(source).tower.digests
    assert adapter_of(changed(source, tmp_path / "tower", only_the_tower)).tower.digests == original
    vision = sorted(filter(is_vision, load((source / "model.safetensors").read_bytes())))
    for weight in vision[0], vision[len(vision) // 2], vision[-1]:
        other = changed(source, tmp_path / weight, lambda all, w=weight: all[w].view(-1)[0].add_(1))
        assert adapter_of(other).tower.digests != original


@settings(max_examples=15)
@given(st.sampled_from(FAST), st.integers(2, 9), st.integers(20, 400), st.integers(20, 400))
def test_layouts_are_what_the_processor_makes_of_real_pixels(
    checkpoint, name, count, height, width
):
    model, index = adapter_of(checkpoint(name)), index_of(count)
    frames = torch.zeros(count, 3, height, width, dtype=torch.uint8)
    described = {"total_num_frames": count, "fps": index.fps, "frames_indices": [*range(count)]}
    made = model.template.processor(
        text=model.template.placeholders["video"] + model.template.placeholders["image"],
        videos=[frames],
        images=[frames[0]],
        video_metadata=[described],
        do_sample_frames=False,
        return_tensors="pt",
    )
    video = model.planner.video_layout(index, [*range(count)], (height, width))
    image = model.planner.image_layout(width, height)
    assert model.template.tokenizer.encode(video.text + image.text) == made["input_ids"][0].tolist()
    for field, value in (video.mm_kwargs | image.mm_kwargs).items():
        torch.testing.assert_close(value, torch.as_tensor(made[field][0]))


@pytest.mark.parametrize("name", [*FAST, "smolvlm"])
def test_an_images_load_on_the_tower_is_known_from_its_size(checkpoint, tiny_model, name):
    model = adapter_of(tiny_model if name == "smolvlm" else checkpoint(name))
    layout = model.planner.image_layout(300, 130)
    pixels = model.tower.image_pixels(torch.zeros(130, 300, 3, dtype=torch.uint8), layout)
    assert model.tower.tile_pixels(layout) == pixels[0].numel() // 3


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("count", [1, 2, 3, 33])
def test_a_very_short_video_is_encoded(checkpoint, name, count):
    model, index = adapter_of(checkpoint(name)), index_of(count)
    indices = sorted(set(model.planner.pick_frames(index)))
    layout = model.planner.video_layout(index, indices, (64, 96))
    tokens = model.tower.encode(torch.zeros(len(indices), 1, 3, *layout.steps.patch), layout)
    assert tokens.shape == (layout.num_tokens, model.tower.embedding_width)


def test_qwen2_5_is_told_the_true_rate_of_a_stretch(checkpoint):
    model = adapter_of(checkpoint("qwen2_5_vl"))
    layout = model.planner.video_layout(index_of(1000), [*range(300, 400, 5)], (64, 96))
    assert layout.mm_kwargs["second_per_grid_ts"] == pytest.approx(1)


def test_video_options_reach_the_processor(checkpoint):
    hour, size = index_of(36000), (720, 1280)
    plain = adapter_of(checkpoint("qwen3_5"))
    longer = adapter_of(checkpoint("qwen3_5"), max_frames=2048, cap_pixels_per_frame=True)
    assert [len(model.planner.pick_frames(hour)) for model in (plain, longer)] == [768, 2048]
    assert [f.planner.video_layout(hour, [0, 1], size).num_tokens for f in (plain, longer)] == [
        880,
        720,
    ]


@given(st.sampled_from(["llava", "qwen3_vl"]), st.lists(st.text(" \nab:", max_size=9), min_size=1))
def test_token_ids_are_the_processors_with_either_kind_of_tokenizer(checkpoint, name, texts):
    model = adapter_of(checkpoint(name))
    messages = [{"role": "user", "content": [{"type": "text", "text": text}]} for text in texts]
    expected = model.template.processor.apply_chat_template(messages, tokenize=True)[0]
    assert prompt_of(model, [("user", [text]) for text in texts]).token_ids == expected


def test_a_model_that_cannot_be_served_is_refused_with_the_reason(checkpoint, tmp_path):
    headless = changed(checkpoint("qwen3_vl"), tmp_path / "headless", lambda all: all.clear())
    (changed(checkpoint("gemma2"), tmp_path / "base", len) / "chat_template.jinja").unlink()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "internvl_chat"}))
    for folder, cause in [
        (headless, "visual weights do not fit"),
        (tmp_path / "base", "no chat template"),
        (tmp_path, "needs the checkpoint's own code"),
    ]:
        with pytest.raises(CannotStart, match=cause):
            adapter_of(folder)


def test_on_the_general_route_an_image_counts_towards_the_memory_limit(checkpoint):
    model = adapter_of(checkpoint("llava"))
    plan = MediaPlan(None, model.planner.image_layout(400, 300))
    assert FramePassthrough(model.config).nbytes(plan) == 400 * 300 * 3
