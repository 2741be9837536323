"""A fault of the disk, or an upload that never ends, loses no good file."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from telecine import AsyncClient, Image, RequestError, ServerPath, Video
from telecine_server.api.status import Failure, tracked
from telecine_server.cache.tiers import DiskTier
from telecine_server.core import UploadChunk
from telecine_server.errors import InvalidRequest, OverLimit
from telecine_server.inputs.uploads import Uploads
from telecine_server.storage.folder import Folder
from tests.support.disk_faults import no_free_descriptors, small_disk
from tests.support.media import ball, clip
from tests.support.scripted import scripted_server


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as mounted:
        yield mounted


@contextmanager
def failing_reads():
    def fail(*arguments, **options):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", fail)
        yield


async def chunks(*parts, size=None):
    for part in parts:
        yield UploadChunk(part, size or sum(map(len, parts)))


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("fault", [failing_reads, no_free_descriptors])
async def test_a_cache_entry_that_cannot_be_read_is_a_miss_and_stays(tmp_path, fault):
    tier, tokens = DiskTier(tmp_path, 10**6), torch.randn(4, 8)
    await tier.put("key", tokens)
    with fault():
        assert await tier.get("key") is None
        await tier.put("other", tokens)
    assert torch.equal(await tier.get("key"), tokens)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
async def test_no_changed_byte_changes_what_an_entry_gives(tmp_path, dtype):
    tier, tokens = DiskTier(tmp_path, 10**6), torch.arange(12).view(2, 2, 3).to(dtype)
    await tier.put("key", tokens)
    torch.testing.assert_close(await tier.get("key"), tokens, rtol=0, atol=0)
    path = tmp_path / "tokens-v1" / "key"
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        if (found := await tier.get("key")) is None:
            assert not path.exists()
        else:  # The byte named something that is not read.
            torch.testing.assert_close(found, tokens, rtol=0, atol=0)


async def test_only_a_wrong_hash_removes_an_upload(tmp_path):
    media_id = await Uploads(Folder(tmp_path, 100)).receive(chunks(b"good"))
    uploads = Uploads(Folder(tmp_path, 100))
    with failing_reads():
        assert await uploads.find(media_id) is None
    with no_free_descriptors(), pytest.raises(Failure, match="ulimit"), tracked("UploadMedia"):
        await uploads.find(media_id)
    assert (await uploads.find(media_id)).path.read_bytes() == b"good"
    (tmp_path / media_id).write_bytes(b"go")
    assert await uploads.find(media_id) is None
    assert names(tmp_path) == set()


async def test_an_upload_with_no_descriptor_may_be_retried(tmp_path):
    uploads = Uploads(Folder(tmp_path, 100))
    with no_free_descriptors(), pytest.raises(Failure, match="ulimit"), tracked("UploadMedia"):
        await uploads.receive(chunks(b"good"))
    assert await uploads.find(await uploads.receive(chunks(b"good")))


@pytest.mark.parametrize("sent", [1, 99])
async def test_an_aborted_upload_evicts_nothing(tmp_path, sent):
    uploads = Uploads(folder := Folder(tmp_path, 100))
    stored = {await uploads.receive(chunks(bytes([n]) * 50)) for n in range(2)}
    with pytest.raises(InvalidRequest, match="not the stated 100"):
        await uploads.receive(chunks(bytes(sent), size=100))
    assert (names(tmp_path), folder.budget.used) == (stored, 100)


async def test_a_stated_size_keeps_no_other_upload_out(tmp_path):
    async def slow():
        yield UploadChunk(b"a", 100)
        assert await uploads.find(await uploads.receive(chunks(bytes(60))))
        yield UploadChunk(bytes(99), 100)

    uploads = Uploads(Folder(tmp_path, 100))
    assert {await uploads.receive(slow())} == names(tmp_path)


def test_drafts_past_their_allowance_evict_as_they_grow(tmp_path, monkeypatch):
    monkeypatch.setattr("telecine_server.storage.folder._DRAFT_ALLOWANCE_BYTES", 10)
    for age, name in enumerate("abcd"):
        (tmp_path / name).write_bytes(bytes(25))
        os.utime(tmp_path / name, (age, age))
    folder = Folder(tmp_path, 100)
    with folder.draft() as one, folder.draft() as other:
        for size, kept in (5, "abcd"), (6, "bcd"), (30, "cd"):
            assert folder.make_room(one, size)
            assert folder.make_room(other, size)
            assert folder.among("abcd") == set(kept)
        assert not folder.make_room(one, 81)
    assert (names(tmp_path), folder.budget.used) == (set("cd"), 50)


async def test_an_upload_whose_room_is_taken_meanwhile_is_refused(tmp_path):
    uploads = Uploads(Folder(tmp_path, 100))
    media_id = await uploads.receive(chunks(bytes(60)))
    pin = uploads.pin(media_id)

    async def slow():
        yield UploadChunk(bytes(61), 61)
        pin.__enter__()

    with pytest.raises(OverLimit, match="in use"):
        await uploads.receive(slow())
    assert names(tmp_path) == {media_id}


@pytest.mark.parametrize("fault", ["make_read_only", "fill"])
async def test_a_disk_that_takes_no_writes_fails_only_new_uploads(disk, tmp_path, fault, caplog):
    async def source(media):
        return (await client.ask(media, "?", max_tokens=1)).receipt.media[0].visual_cache

    ball("red").save(uploaded := tmp_path / "red.png")
    ball("blue").save(new := tmp_path / "blue.png")
    (tmp_path / "cache").symlink_to(disk.path)
    disk_only = {"device_cache_bytes": 0, "host_cache_bytes": 0}
    async with (
        scripted_server(tmp_path, **disk_only) as server,
        AsyncClient(server.address) as client,
    ):
        # The first answer does not wait for its write, but the second does.
        assert [await source(Image(uploaded)) for _ in range(2)] == ["miss", "disk"]
        getattr(disk, fault)()
        assert await source(Image(uploaded)) == "disk"
    before = set(disk.path.rglob("*"))
    async with (
        scripted_server(tmp_path, **disk_only) as server,
        AsyncClient(server.address) as client,
    ):
        assert await source(Image(uploaded)) == "disk"
        in_place = Video(clip(server.root / "clip.mp4", 8))
        assert [await source(in_place) for _ in range(3)] == ["miss"] * 3
        with pytest.raises(RequestError, match="cannot store the upload") as raised:
            await source(Image(new))
    assert raised.value.code == "RESOURCE_EXHAUSTED"
    assert set(disk.path.rglob("*")) == before
    assert sum("tokens-v1" in record.getMessage() for record in caplog.records) == 1


async def test_a_read_only_folder_need_not_exist_or_fit_its_budget(disk):
    await DiskTier(disk.path, 10**5).put("key", tokens := torch.randn(40, 8))
    disk.make_read_only()
    assert torch.equal(await DiskTier(disk.path, 10).get("key"), tokens)
    absent = DiskTier(disk.path / "absent", 10**5)
    await absent.put("key", tokens)
    assert await absent.get("key") is None


@pytest.mark.parametrize("fault", ["make_read_only", "fill"])
def test_scratch_files_go_elsewhere_when_the_disk_takes_none(disk, fault):
    getattr(disk, fault)()
    with Folder(disk.path / "files", 100).scratch() as path:
        path.write_bytes(bytes(10**5))
        assert path.stat().st_size == 10**5
    assert not path.exists()


async def test_a_server_out_of_descriptors_says_to_try_again(tmp_path):
    async with scripted_server(tmp_path) as server, AsyncClient(server.address) as client:
        ball("red").save(server.root / "red.png")
        await client.ask("?", max_tokens=1)
        image = Image(ServerPath("red.png"))
        with no_free_descriptors(), pytest.raises(RequestError, match="ulimit -n") as raised:
            await client.ask(image, "?", max_tokens=1)
        assert raised.value.code == "RESOURCE_EXHAUSTED"
        assert (await client.ask(image, "?", max_tokens=1)).receipt.media
