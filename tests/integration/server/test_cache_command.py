import json

from telecine import Video
from tests.support.media import clip
from tests.support.servers import serving
from tests.support.tiny_model import write_tiny_model

DISK_ONLY = "--device-cache-gb", 0, "--host-cache-gb", 0


def test_a_fine_tuned_checkpoint_hits_until_the_cache_is_cleared(tiny_model, cli, tmp_path):
    def source(server):
        return server.client.ask(video, "?", max_tokens=1).receipt.media[0].visual_cache

    def entries(*arguments):
        shown = json.loads(cli("cache", *arguments, "--cache-dir", cache, "--json").stdout)
        return shown["tokens"]["entries"], shown["uploads"]["entries"]

    video, cache = Video(clip(tmp_path / "clip.mp4"), 2), tmp_path / "cache"
    assert entries() == (0, 0)
    with serving(tiny_model, "transformers", tmp_path, *DISK_ONLY) as server:
        assert [source(server), source(server)] == ["miss", "disk"]  # A hit waits for the write.
    (cache / "notes.txt").write_text("Not telecine's.")
    tuned = write_tiny_model(tmp_path / "tuned", lambda model: model.lm_head.weight.add_(1))
    with serving(tuned, "transformers", tmp_path, *DISK_ONLY) as server:
        assert source(server) == "disk"
        assert entries() == (1, 1)
        assert entries("clear") == (0, 1)
        assert [source(server), source(server)] == ["miss", "disk"]
        assert entries("clear", "--uploads") == (0, 0)
        assert [source(server), source(server)] == ["miss", "disk"]
    assert (cache / "notes.txt").exists()
    assert "1 entries" in cli("cache", "--cache-dir", cache).stdout
