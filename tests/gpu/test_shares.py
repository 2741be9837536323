"""The server keeps to its shares of the GPU's memory."""

import pytest
import torch
import transformers as hf
from PIL import Image as Picture

from telecine import Image, Message, Query, Video
from telecine_server.errors import OverLimit
from tests.support import cuda_jobs
from tests.support.in_process import settings_for
from tests.support.media import clip
from tests.support.tiny_families import qwen, rope, write_checkpoint

SHARE = 27 * 2**20
# The published towers' proportions, at a quarter of their width.
TOWERS = {
    "qwen3_vl": lambda: qwen(
        hf.Qwen3VLConfig,
        rope([12, 10, 10]),
        {"depth": 4, "hidden_size": 288, "intermediate_size": 1076, "num_heads": 4}
        | {"out_hidden_size": 1024, "deepstack_visual_indexes": [0, 1, 2]},
    ),
    "qwen2_5_vl": lambda: qwen(
        hf.Qwen2_5_VLConfig,
        rope([12, 10, 10]),
        {"hidden_size": 320, "intermediate_size": 855, "num_heads": 4}
        | {"out_hidden_size": 896, "fullatt_block_indexes": [1]},
        patch=14,
    ),
}


def test_the_servers_allocator_stops_at_its_share(on_cuda, checkpoint, tmp_path):
    settings = settings_for(checkpoint("qwen3_vl"), tmp_path, decoder="pyav")
    assert on_cuda(cuda_jobs.allocations_beside_vllm, settings) == [True, False]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU host may not reach the hub")
@pytest.mark.parametrize(("gib", "device"), [(2, "cpu"), (4, "cuda")])
def test_whisper_takes_the_gpu_only_if_its_share_holds_it(on_cuda, gib, device):
    assert on_cuda(cuda_jobs.whisper_device, gib * 2**30) == device


@pytest.mark.parametrize("name", TOWERS)
def test_the_tower_stays_within_its_share(on_cuda, tmp_path, name):
    model = write_checkpoint(*TOWERS[name](), tmp_path / "model")
    sizes = {"size": {"shortest_edge": 4096, "longest_edge": 4096**2}}
    settings = settings_for(model, tmp_path, image_options=sizes, decoder="pyav")
    for file, side in ("fits.png", 576), ("over.png", 896):
        Picture.new("RGB", (side, side), "red").save(tmp_path / file)
    # In one chunk, these frames would take far more than the share.
    video = Video(clip(tmp_path / "clip.mp4", 16, size=(336, 336)), frames=16)
    parts = video, Image(tmp_path / "fits.png"), Image(tmp_path / "over.png")
    queries = [Query([Message([part, "?"])], max_tokens=1) for part in parts]
    (*answers, refusal), peak = on_cuda(cuda_jobs.peak_of_tower, settings, queries, SHARE)
    assert [answer.receipt.media[0].visual_cache for answer in answers] == ["miss", "miss"]
    assert SHARE / 2 < peak <= SHARE
    assert isinstance(refusal, OverLimit)
    assert "shrink the image" in str(refusal)
