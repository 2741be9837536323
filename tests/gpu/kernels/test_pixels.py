import numpy as np
import pytest
import torch
from PIL import Image

from telecine_kernels.pixels import GPU_TILE, Colour, PixelPlan, pixels, pixels_reference
from telecine_server.encode.device_pixels import resize_matrix

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AFFINE = torch.tensor([[0.02, 0.01, 0.015], [-2.0, -1.0, 0.5]])


@pytest.fixture(autouse=True)
def gpu_tiles(monkeypatch):
    monkeypatch.setattr("telecine_kernels.pixels.TILE", GPU_TILE)


def antialiased(source, target):
    identity = torch.eye(source)[None, None]
    resized = torch.nn.functional.interpolate(
        identity, (target, source), mode="bicubic", antialias=True
    )
    return resized[0, 0].to(DEVICE)


def case(stored, out, turns=0, colour=None, patch=None, dtype=torch.float32):
    torch.manual_seed(0)
    (height, width), upright = stored, stored[::-1] if turns % 2 else stored
    frames = torch.randint(256, (2, height * 3 // 2, width) if colour else (2, height, width, 3))
    matrices = map(antialiased, upright, out)
    plan = PixelPlan(*matrices, turns, colour, AFFINE.to(DEVICE), patch or out, dtype)
    return frames.to(DEVICE, torch.uint8), plan


def assert_within(levels, frames, plan):
    ours, theirs = pixels(frames, plan), pixels_reference(frames, plan)
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=levels * 0.02)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("colour", [None, Colour.of(1, False)], ids=["rgb", "planes"])
@pytest.mark.parametrize(
    ("stored", "out"), [((2, 2), (5, 3)), ((46, 70), (130, 97)), ((302, 198), (70, 40))]
)
def test_matches_the_reference(stored, out, colour, turns):
    assert_within(1, *case(stored, out, turns, colour))


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", [1, 6, 9])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_colours_and_dtypes(dtype, matrix, full_range):
    assert_within(2, *case((64, 96), (32, 32), 0, Colour.of(matrix, full_range), dtype=dtype))


@pytest.mark.parametrize("turns", [0, 1])
def test_patches_are_in_reading_order(turns):
    frames, plan = case((84, 84), (84, 84), turns, patch=(14, 28))
    upright = frames.rot90(turns, (1, 2))
    expected = upright[1, 14:28, 56:84].cpu() * AFFINE[0] + AFFINE[1]  # Row 1, column 2, of 3.
    for function in pixels, pixels_reference:
        torch.testing.assert_close(function(frames, plan)[1, 5].cpu(), expected.permute(2, 0, 1))


@pytest.mark.parametrize("turns", [0, 1])
def test_444_planes_with_repeated_chroma_give_what_420_gives(turns):
    frames, plan = case((46, 70), (40, 33), turns, Colour.of(1, False))
    chroma = frames[:, 46:].reshape(2, 46, 35).repeat_interleave(2, 1).repeat_interleave(2, 2)
    full = torch.cat([frames[:, :46], chroma], 1)
    for function in pixels, pixels_reference:
        assert function(full, plan).equal(function(frames, plan))


@pytest.mark.parametrize("resample", list(Image.Resampling))
@pytest.mark.parametrize(
    "lengths", [(2, 5), (1080, 28), (144, 1000), (720, 720), (481, 1152, 512), (900, 60, 2048, 90)]
)
def test_a_resize_matrix_is_the_resized_identity(lengths, resample):
    identity = Image.fromarray(np.eye(lengths[0], dtype=np.float32))
    for length in lengths[1:]:
        identity = identity.resize((lengths[0], length), resample)
    assert np.array_equal(resize_matrix(lengths, resample, DEVICE).cpu(), identity)


def test_a_resize_matrix_is_made_from_its_band_alone(monkeypatch):
    widths, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda image, *how: widths.append(image.width) or resize(image, *how)
    )
    resize_matrix((3840, 2048, 512), Image.Resampling.LANCZOS, DEVICE)
    assert 0 < max(widths) < 3840 / 20


def test_frames_of_another_size_are_refused():
    frames, plan = case((8, 8), (4, 4))
    with pytest.raises(ValueError, match="expected uint8 frames"):
        pixels(frames[:, 1:], plan)
