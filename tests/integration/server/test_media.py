"""Uploads, and files under a media root."""

import os
import re
import time
from pathlib import Path

import grpc
import psutil
import pytest
from blake3 import blake3

from telecine import Client, RequestError, ServerPath, Video
from telecine_proto import pb, rpc
from tests.support.media import clip
from tests.support.scripted import scripted_server_thread
from tests.support.servers import eventually


def test_a_file_is_named_by_its_bytes_and_sent_once(tiny_server, tmp_path):
    content, growth = os.urandom(5_000_000), tiny_server.watch()
    for name in "first", "second":
        (tmp_path / name).write_bytes(content)
        with Client(tiny_server.address) as client:
            assert client.upload(tmp_path / name).id == blake3(content).hexdigest()
    assert growth("telecine_uploaded_bytes_total") == len(content)


def test_a_gigabyte_is_never_held_in_memory(tiny_server, tmp_path):
    def peak(pid):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024

    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", 10**9)
    before = {}
    for pid in os.getpid(), tiny_server.process.pid:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
        before[pid] = psutil.Process(pid).memory_info().rss
    stored = tiny_server.cache / "uploads-v1" / tiny_server.client.upload(tmp_path / "large").id
    assert stored.stat().st_size == 10**9
    stored.unlink()
    for pid, memory in before.items():
        assert peak(pid) - memory < 200e6


def test_an_abandoned_upload_leaves_nothing(tiny_server):
    uploads = tiny_server.cache / "uploads-v1"
    before, growth = set(uploads.iterdir()), tiny_server.watch()

    def chunks():
        for _ in range(500):
            yield pb.UploadMediaRequest(chunk=b"part of a file", size=10**6)
            time.sleep(0.1)

    with grpc.insecure_channel(tiny_server.address) as channel:
        call = rpc.InferenceServiceStub(channel).UploadMedia.future(chunks())
        eventually(lambda: set(uploads.iterdir()) != before)
        call.cancel()
    eventually(lambda: growth("telecine_requests_total", method="UploadMedia") == 1)
    assert set(uploads.iterdir()) == before


def test_uploads_keep_to_their_budget_and_are_sent_again_when_needed(tmp_path):
    first, second = (clip(tmp_path / f"{seed}.mp4", seed=seed) for seed in (1, 2))
    budget = round(1.2 * max(first.stat().st_size, second.stat().st_size))
    (tmp_path / "large").write_bytes(bytes(50_000_000))
    with (
        scripted_server_thread(tmp_path, upload_bytes=budget) as server,
        Client(server.address) as client,
    ):
        for path in first, second, first:
            assert client.ask(Video(path, 2), "?", max_tokens=1).receipt.media
            assert len(list((server.cache / "uploads-v1").iterdir())) == 1
        with pytest.raises(RequestError, match="upload budget") as raised:
            client.upload(tmp_path / "large")
    assert raised.value.code == "RESOURCE_EXHAUSTED"


def test_a_file_under_a_root_is_read_in_place(tiny_server):
    path, growth = clip(tiny_server.root / "in place.mp4", seed=31), tiny_server.watch()
    for source in path, ServerPath(str(path)), ServerPath(path.name):
        (media,) = tiny_server.client.ask(Video(source, 2), "?", max_tokens=1).receipt.media
        assert media.media_id == blake3(path.read_bytes()).hexdigest()
    assert growth("telecine_uploaded_bytes_total") == 0
    assert growth("telecine_decodes_total") == 1


@pytest.mark.parametrize("name", [lambda path: path, lambda path: ServerPath(path.name)])
def test_a_file_changed_in_place_is_noticed(tiny_server, name):
    for count in 20, 30:
        path = clip(tiny_server.root / "changing.mp4", count)
        assert tiny_server.client.plan(Video(name(path))).frame_count == count


def test_nothing_outside_a_root_can_be_read(tiny_server):
    outside = clip(tiny_server.root.parent / "outside.mp4")
    (tiny_server.root / "link.mp4").symlink_to(outside)
    for path in str(outside), "../outside.mp4", "link.mp4", "../absent.mp4":
        with pytest.raises(RequestError) as raised:
            tiny_server.client.plan(Video(ServerPath(path)))
        assert raised.value.code == "PERMISSION_DENIED"
