"""An entry that the previous release cached is found again, unless its content would differ."""

from types import SimpleNamespace

import pytest
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from telecine_server.assembly import make_encoders
from telecine_server.core import MediaPlan
from tests.support.in_process import in_process, settings_for
from tests.support.lookalikes import write_lookalike
from tests.support.plans import adapter_of, lay_out

CLIP = {"image_mean": tuple(OPENAI_CLIP_MEAN), "image_std": tuple(OPENAI_CLIP_STD)}
# A model and its video options. Then the start of the key that the release gave an image, a
# two-second video and an hour-long one, and which of them have changed since.
CASES = [
    ("qwen3_vl", {}, "adac8ca4 c3a18c02 da55c946", ()),
    ("qwen3_5", {}, "aa7c6634 46136201 102b61b8", ()),
    ("qwen2_5_vl", {}, "02cc442c 3d9bb0a3 befcbd23", ("hour",)),
    ("qwen2_5_vl", {"cap_pixels_per_frame": True}, "3ed5d243 65339212 b32e960d", ()),
    ("internvl", {}, "d0b5e194 4854145f 95e4f95c", ("short", "hour")),
    ("internvl", CLIP, "d0b5e194 4854145f 95e4f95c", ()),
    ("llava", {}, "42114208 207630d0 674c419e", ()),
]


def without_randomness(model):
    for weight in model.parameters():
        weight.fill_(1)


def keys(folder, options):
    model, file = adapter_of(folder, **options), SimpleNamespace(id="some media")
    plans = {
        "image": MediaPlan(file, model.planner.image_layout(640, 480)),
        "short": MediaPlan(file, *lay_out(model, 2)),
        "hour": MediaPlan(file, *lay_out(model)),
    }
    encoders = make_encoders(model, None)
    return {name: encoders[plan.layout.kind].cache_key(plan)[:8] for name, plan in plans.items()}


@pytest.mark.parametrize(("name", "options", "released", "changed"), CASES)
def test_only_changed_content_misses(tmp_path, monkeypatch, name, options, released, changed):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    now = keys(write_lookalike(name, tmp_path, without_randomness), options)
    assert tuple(kind for kind, key in now.items() if key not in released.split()) == changed


@pytest.mark.parametrize(
    ("name", "recorded"),
    [("qwen3_vl", []), ("qwen2_5_vl", ["token_budget"]), ("internvl", [*CLIP])],
)
async def test_a_run_cannot_mix_the_releases_frames_with_todays(
    checkpoint, tmp_path, name, recorded
):
    """A run resumes only on a server with the options that it recorded."""
    async with in_process(settings_for(checkpoint(name), tmp_path)) as server:
        assert sorted(server.info.options) == [f"video.{option}" for option in recorded]
