import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from telecine_server.decode.index import FrameIndex, Track
from telecine_server.models.family import load_family
from tests.support.media import pictures
from tests.support.tiny_model import write_tiny_model


@settings(max_examples=25)
@given(st.integers(1, 3000), st.integers(1, 3000))
def test_an_images_layout_is_what_the_processor_makes_of_its_pixels(family, width, height):
    made = family.processor(text="<image>", images=[Image.new("RGB", (width, height))])
    layout = family.image_layout(width, height)
    assert family.processor.tokenizer.encode(layout.text) == made["input_ids"][0]
    assert layout.tokens == 64 * len(made["pixel_values"][0])


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (191, 333), (3840, 2160)])
def test_the_gpus_pixel_steps_match_the_processors(family, width, height):
    frames = torch.from_numpy(np.stack(list(pictures(1, width, height)))).permute(0, 3, 1, 2)
    frames[..., ::16] = 255  # Hard edges, where filters differ most.
    track = Track(0, "h264", "yuv420p", width, height, 0, (1, 10), 1, True)
    layout = family.video_layout(FrameIndex(track, np.array([0]), np.array([0])), [0])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours = family.device_pixels(frames.to(device), layout).cpu()
    levels = (ours - family.pixels(frames, layout)).abs() * 127.5
    assert levels.max() < 2.5
    assert levels.mean() < 0.05


@pytest.mark.parametrize(
    ("weight", "same"),
    [
        ("lm_head.weight", True),
        ("model.connector.modality_projection.proj.weight", False),
        ("model.vision_model.post_layernorm.weight", False),
    ],
)
def test_only_vision_weights_change_the_cache_key(family, tmp_path, weight, same):
    write_tiny_model(tmp_path, lambda model: model.get_parameter(weight).view(-1)[0].add_(1))
    other = load_family(str(tmp_path), torch.device("cpu"), "float32")
    assert (other.vision_digest == family.vision_digest) == same
    assert other.checkpoint.digest() != family.checkpoint.digest()
