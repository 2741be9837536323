"""The cache folder, when servers share it, die, or run out of disk."""

import asyncio
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from telecine import RequestError, Video
from telecine_proto import pb, rpc
from telecine_server.core import UploadChunk
from telecine_server.errors import TimedOut
from telecine_server.inputs.uploads import Uploads
from telecine_server.storage.folder import Folder
from tests.support.media import clip
from tests.support.servers import eventually, serving

DISK_ONLY = "--device-cache-gb", 0, "--host-cache-gb", 0


def ask(server, path):
    return server.client.ask(Video(path, 8), "?", choices=["A", "B"])


def sizes(folder):
    return [path.stat().st_size for path in folder.iterdir()]


def test_after_a_kill_damage_is_made_good_and_half_written_files_go(small_model, tmp_path):
    path, uploads = clip(tmp_path / "clip.mp4"), tmp_path / "cache" / "uploads-v1"

    def chunks():
        while server.process.poll() is None:
            yield pb.UploadMediaRequest(chunk=b"part of a file", size=10**6)
            time.sleep(0.05)

    with (
        serving(small_model, "transformers", tmp_path) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        expected = ask(server, path)
        call = rpc.InferenceServiceStub(channel).UploadMedia.future(chunks())
        eventually(lambda: len(sizes(uploads)) == 2)
        server.process.kill()
        assert call.exception()
    for stored in (tmp_path / "cache").glob("*/*"):
        stored.write_bytes(stored.read_bytes()[:-1] + b"\xa5")
        os.utime(stored, (time.time() - 60,) * 2)

    with serving(small_model, "transformers", tmp_path) as server:
        assert len(sizes(uploads)) == 1
        again = ask(server, path)
        assert server.metric("telecine_uploaded_bytes_total") == path.stat().st_size
    assert again.receipt.media[0].visual_cache == "miss"
    assert again.choice_probabilities == expected.choice_probabilities


def test_two_servers_share_a_folder_and_its_budgets(small_model, tmp_path):
    paths = [clip(tmp_path / f"{seed}.mp4", 16, seed=seed) for seed in range(12)]
    uploads, tokens = 5 * max(path.stat().st_size for path in paths), 60_000
    options = *DISK_ONLY, "--upload-gb", uploads / 1e9, "--disk-cache-gb", tokens / 1e9
    with (
        serving(small_model, "transformers", tmp_path, *options) as one,
        serving(small_model, "transformers", tmp_path, *options) as other,
    ):
        # A server's second answer waits for the first one's write.
        sources = [ask(s, paths[0]).receipt.media[0].visual_cache for s in (one, one, other)]
        assert sources == ["miss", "disk", "disk"]
        assert other.metric("telecine_uploaded_bytes_total") == 0

        def run(server, order):
            return {path: ask(server, path).choice_probabilities for path in order * 2}

        with ThreadPoolExecutor() as threads:
            first, second = threads.map(run, (one, other), (paths, paths[::-1]))
        assert first == second
        time.sleep(1)  # Each looks at the folder again only so often.
        last = clip(tmp_path / "last.mp4", 16, seed=99)
        ask(one, last)
        ask(one, last)  # Waits for the write, and so for its evictions.
    assert sum(sizes(one.cache / "uploads-v1")) <= uploads
    assert 0 < sum(sizes(one.cache / "tokens-v1")) <= tokens


def test_a_full_disk_fails_uploads_and_nothing_else(small_server, tmp_path):
    def limit_files(size):
        resource.prlimit(small_server.process.pid, resource.RLIMIT_FSIZE, (size, -1))

    there, large = clip(small_server.root / "there.mp4", seed=91), tmp_path / "large"
    large.write_bytes(os.urandom(5_000_000))
    before = set(small_server.cache.rglob("*"))
    limit_files(1000)
    try:
        answer = ask(small_server, there)
        with pytest.raises(RequestError, match="cannot store the upload") as raised:
            small_server.client.upload(large)
    finally:
        limit_files(-1)
    assert (answer.receipt.media[0].visual_cache, raised.value.code) == (
        "miss",
        "RESOURCE_EXHAUSTED",
    )
    assert set(small_server.cache.rglob("*")) == before
    assert small_server.client.upload(large)


async def test_a_stalled_upload_is_dropped_and_gives_back_its_room(tmp_path, monkeypatch):
    async def chunks():
        yield UploadChunk(b"start", file_size=900)
        assert len(sizes(tmp_path)) == 1
        await asyncio.Event().wait()

    monkeypatch.setattr("telecine_server.inputs.uploads.UPLOAD_STALL_TIMEOUT_S", 0.1)
    folder = Folder(tmp_path, 1000)
    with pytest.raises(TimedOut):
        await Uploads(folder).receive(chunks())
    assert (folder.budget.used, sizes(tmp_path)) == (0, [])
