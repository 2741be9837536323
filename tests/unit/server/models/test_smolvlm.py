import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from telecine_server.encode.device_pixels import DevicePixels
from telecine_server.encode.host_pixels import HostPixels
from telecine_server.models.config import ModelOptions
from telecine_server.models.registry import load_adapter
from tests.support.media import plain_index, textured_frames
from tests.support.tiny_model import write_tiny_model


@settings(max_examples=25)
@given(st.integers(1, 3000), st.integers(1, 3000))
def test_an_images_layout_is_what_the_processor_makes_of_its_pixels(model, width, height):
    made = model.template.processor(text="<image>", images=[Image.new("RGB", (width, height))])
    layout = model.planner.image_layout(width, height)
    assert model.template.processor.tokenizer.encode(layout.text) == made["input_ids"][0]
    assert layout.num_tokens == 64 * len(made["pixel_values"][0])


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (191, 333)])
def test_video_pixels_are_the_processors(model, width, height):
    frames = torch.from_numpy(np.stack(list(textured_frames(1, width, height))))
    frames[:, :, ::16] = 235  # Hard edges, where filters differ most.
    index = plain_index([0], stored_width=width, stored_height=height)
    steps = model.planner.video_layout(index, [0], (height, width)).steps
    expected = model.planner.video_processor([frames], return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(HostPixels()(frames, index.track, steps)[:, 0], expected)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernel = DevicePixels(device, torch.float32)
    levels = (kernel(frames.to(device), index.track, steps).cpu()[:, 0] - expected).abs() * 127.5
    assert kernel.name == "triton"
    assert levels.mean() < 0.5
    assert levels.flatten().quantile(0.99) < 3


@pytest.mark.parametrize(
    ("weight", "same"),
    [
        ("lm_head.weight", True),
        ("model.connector.modality_projection.proj.weight", False),
        ("model.vision_model.post_layernorm.weight", False),
    ],
)
def test_only_vision_weights_change_the_cache_key(model, tmp_path, weight, same):
    write_tiny_model(tmp_path, lambda weights: weights.get_parameter(weight).view(-1)[0].add_(1))
    other = load_adapter(str(tmp_path), torch.device("cpu"), ModelOptions("float32"))
    assert (other.tower.digests == model.tower.digests) == same
    assert other.config.checkpoint.digest() != model.config.checkpoint.digest()
