"""Concurrent requests share the hashing and the upload of a file."""

import asyncio

import pytest
from blake3 import blake3

from telecine import RequestError
from telecine._transport import uploads
from telecine._transport.uploads import FileHasher, Uploader
from telecine_proto import pb
from tests.support.disk_faults import no_free_descriptors


class FakeStub:
    """Stores uploads in memory. Each waits for `may_finish`."""

    def __init__(self):
        self.stored, self.calls = set(), []
        self.started, self.may_finish = asyncio.Event(), asyncio.Event()

    async def FindMedia(self, request):
        return pb.FindMediaResponse(found=request.media_id in self.stored)

    def UploadMedia(self):
        self.calls.append(FakeUpload(self))
        self.started.set()
        return self.calls[-1]


class FakeUpload:
    def __init__(self, stub):
        self._stub, self._hash, self.closed = stub, blake3(), asyncio.Event()

    async def write(self, request):
        self._hash.update(request.chunk)

    async def done_writing(self):
        await self._stub.may_finish.wait()
        self._stub.stored.add(self._hash.hexdigest())

    def __await__(self):
        return asyncio.sleep(0, pb.UploadMediaResponse(media_id=self._hash.hexdigest())).__await__()

    def cancel(self):
        self.closed.set()


@pytest.fixture
async def file(tmp_path):
    (tmp_path / "video").write_bytes(b"frames")
    return await FileHasher().hash(tmp_path / "video")


async def test_a_file_is_read_once_until_it_changes(file, monkeypatch):
    reads, hash_file, hasher = [], uploads._hash_file, FileHasher()

    def counted(*arguments):
        reads.append(arguments)
        return hash_file(*arguments)

    monkeypatch.setattr(uploads, "_hash_file", counted)
    assert await asyncio.gather(hasher.hash(file.path), hasher.hash(str(file.path))) == [file] * 2
    assert await hasher.hash(file.path) == file
    assert len(reads) == 1
    file.path.write_bytes(b"other frames")
    assert (await hasher.hash(file.path)).id == blake3(b"other frames").hexdigest()


async def test_requests_share_an_upload_and_a_second_one_after_the_server_drops_it(file):
    uploader = Uploader(stub := FakeStub())
    stub.may_finish.set()
    for uploaded in 1, 2:
        stub.stored.clear()
        await asyncio.gather(*(uploader.ensure(file, recheck=uploaded > 1) for _ in range(3)))
        await uploader.ensure(file)
        assert (len(stub.calls), stub.stored) == (uploaded, {file.id})


async def test_a_request_gets_its_file_uploaded_when_another_is_cancelled(file):
    uploader = Uploader(stub := FakeStub())
    first, second = (asyncio.create_task(uploader.ensure(file)) for _ in range(2))
    await stub.started.wait()
    first.cancel()
    await asyncio.wait([first])
    stub.may_finish.set()
    await second
    assert stub.stored == {file.id}


async def test_an_upload_that_no_request_wants_is_cancelled_and_can_start_again(file):
    uploader = Uploader(stub := FakeStub())
    requests = asyncio.gather(uploader.ensure(file), uploader.ensure(file))
    await stub.started.wait()
    requests.cancel()
    with pytest.raises(asyncio.CancelledError):
        await requests
    await asyncio.wait_for(stub.calls[0].closed.wait(), 10)
    assert not stub.stored
    stub.may_finish.set()
    await uploader.ensure(file)
    assert stub.stored == {file.id}


async def test_a_failed_upload_is_not_remembered(file):
    uploader = Uploader(stub := FakeStub())
    stub.may_finish.set()
    file.path.write_bytes(b"edited")
    with pytest.raises(RequestError, match="changed while it was being uploaded"):
        await uploader.ensure(file)
    file.path.write_bytes(b"frames")
    await uploader.ensure(file)
    assert file.id in stub.stored


async def test_running_out_of_descriptors_is_not_the_files_fault_and_passes(file):
    hasher = FileHasher()
    with no_free_descriptors(), pytest.raises(RequestError, match="ulimit -n") as raised:
        await hasher.hash(file.path)
    assert raised.value.code == "RESOURCE_EXHAUSTED"
    assert await hasher.hash(file.path) == file
