"""Workers that fail, are cancelled, sit idle or run short of what the host gives them."""

import asyncio
import errno
import os
import resource
from contextlib import aclosing

import numpy as np
import psutil
import pytest

from telecine_media.backends.pyav.write import write_video
from telecine_media.errors import OutOfResources, UserFacingError
from telecine_media.reader import open_reader
from telecine_media.turns import CALLER
from telecine_media.workers.process import WorkerProcess
from tests.support.media import ball, clip

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def read(reader, path, count=8):
    index = await reader.index(path)
    return [frame async for frame in reader.frames(path, index, index.spread_evenly(count))]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def workers():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "telecine_media.workers.main" in child.cmdline()]


@pytest.fixture
def new_workers():
    """Returns a function that lists the workers started during the test."""
    before = set(workers())
    return lambda: [worker for worker in workers() if worker not in before]


@pytest.mark.parametrize("fault", ["hung", "crashed"])
async def test_a_worker_that_fails_on_a_file_costs_one_read(reader, tmp_path, monkeypatch, fault):
    os.mkfifo(path := tmp_path / "clip.mp4")
    with monkeypatch.context() as patch:
        patch.setattr(reader.pool, "stall_timeout_s", 1 if fault == "hung" else 60)
        job = asyncio.create_task(reader.index(path))
        # This returns once a worker has opened the pipe, and the worker then waits for its bytes.
        with await asyncio.to_thread(path.open, "wb"):
            before = workers()
            for worker in before if fault == "crashed" else ():
                worker.kill()
            with pytest.raises(UserFacingError, match=f"{fault} on this file"):
                await job
    assert not all(worker.is_running() for worker in before)
    path.unlink()
    assert len(await read(reader, clip(path))) == 8


async def test_a_file_is_not_blamed_for_workers_that_died_while_idle(reader, tmp_path):
    path = clip(tmp_path / "clip.mp4")
    await asyncio.gather(*(reader.index(path) for _ in range(reader.pool.sizes["pyav"])))
    lost = workers()
    for worker in lost:
        worker.suspend()
    job = asyncio.create_task(reader.index(path))
    await asyncio.sleep(0)  # The job is sent to one of them.
    for worker in lost:
        worker.kill()
    assert (await job).frame_count == 60


async def test_cancelling_keeps_the_workers_and_their_frames_right(tmp_path, new_workers):
    path = clip(tmp_path / "clip.mp4")
    async with open_reader("pyav", cores=2) as reader:
        started, index = new_workers(), await reader.index(path)
        expected = await read(reader, path)
        for taken in range(1, 41):
            async with aclosing(aiter(reader.frames(path, index, range(60)))) as frames:
                for _ in range(taken):
                    await anext(frames)
        assert np.array_equal(await read(reader, path), expected)
        assert new_workers() == started


async def test_a_cancel_ends_a_long_job_that_gives_no_frames(tmp_path, new_workers):
    """Indexing a raw stream decodes all of it, which for this one would take many minutes."""
    stream = tmp_path / "short.h264"
    write_video(stream, [np.zeros((1080, 1920, 3), np.uint8)] * 30, 30, "libx264")
    (path := tmp_path / "long.h264").write_bytes(stream.read_bytes() * 10_000)
    async with open_reader("pyav", cores=1) as reader:
        (worker,), job = new_workers(), asyncio.create_task(reader.index(path))
        await until(lambda: str(path) in [file.path for file in worker.open_files()])
        job.cancel()
        async with asyncio.timeout(30):
            assert (await reader.index(stream)).frame_count == 30
        assert new_workers() == [worker]


async def test_a_cancelled_job_that_stalls_is_killed(tmp_path, new_workers):
    os.mkfifo(path := tmp_path / "clip.mp4")
    async with open_reader("pyav", cores=1) as reader:
        (worker,), job = new_workers(), asyncio.create_task(reader.index(path))
        with await asyncio.to_thread(path.open, "wb"):
            reader.pool.stall_timeout_s = 0.2
            job.cancel()
            await until(lambda: not worker.is_running())


async def test_a_cancel_does_not_waste_a_starting_worker(tmp_path, new_workers, monkeypatch):
    path, starts, spawn = clip(tmp_path / "clip.mp4"), [], WorkerProcess._spawn
    async with open_reader("pyav", cores=1) as reader:
        (worker,) = new_workers()
        worker.kill()
        monkeypatch.setattr(WorkerProcess, "_spawn", lambda *how: starts.append(1) or spawn(*how))
        for _ in range(10):
            job = asyncio.create_task(reader.index(path))
            await until(lambda: starts)
            await asyncio.sleep(0)
            job.cancel()
            await asyncio.wait([job])
        assert len(await read(reader, path)) == 8
    assert (len(starts), new_workers()) == (1, [])


async def test_another_callers_image_passes_jobs_that_hold_every_worker(tmp_path):
    os.mkfifo(path := tmp_path / "clip.mp4")
    ball("red", size=(64, 64)).save(tmp_path / "ball.png")
    async with open_reader("pyav", cores=1, spare_workers=1) as reader:
        jobs = [asyncio.create_task(reader.index(path)) for _ in range(4)]
        with await asyncio.to_thread(path.open, "wb"):
            CALLER.set("another")
            async with asyncio.timeout(30):
                pixels, _ = await reader.image(tmp_path / "ball.png")
            assert pixels.shape == (64, 64, 3)
            assert not any(job.done() for job in jobs)
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)


async def test_an_idle_worker_gives_back_its_memory_and_its_files(tmp_path, new_workers):
    path = clip(tmp_path / "4k.mp4", 3, size=(3840, 2160), options={"preset": "ultrafast"})
    async with open_reader("pyav", cores=1) as reader:
        (worker,) = new_workers()
        descriptors, rss = worker.num_fds(), worker.memory_info().rss
        expected = await read(reader, path, 2)
        # Less than one frame. The one descriptor is its map of the slot.
        await until(lambda: worker.memory_info().rss < rss + expected[0].nbytes)
        assert worker.num_fds() == descriptors + 1
        assert np.array_equal(await read(reader, path, 2), expected)


async def test_descriptors_do_not_grow_with_the_number_of_files(tmp_path, new_workers):
    video = clip(tmp_path / "clip.mp4", 4, size=(64, 48)).read_bytes()
    ball("red", size=(64, 64)).save(image := tmp_path / "ball.png")
    async with open_reader("pyav", cores=1) as reader:
        (worker,) = new_workers()
        theirs, ours = worker.num_fds(), psutil.Process().num_fds()
        for number in range(40):
            (path := tmp_path / f"{number}.mp4").write_bytes(video)
            await asyncio.gather(read(reader, path, 1), reader.image(image))
        assert worker.num_fds() <= theirs + 5
        assert psutil.Process().num_fds() <= ours + 1


@pytest.mark.parametrize("job", ["index", "frames", "image_size", "image"])
async def test_a_shortage_of_descriptors_is_not_blamed_on_the_file(tmp_path, new_workers, job):
    video = clip(tmp_path / "clip.mp4")
    ball("red").save(image := tmp_path / "ball.png")
    async with open_reader("pyav", cores=1) as reader:
        (worker,), index = new_workers(), await reader.index(video)
        await reader.image(image)

        async def frames():
            return [frame async for frame in reader.frames(video, index, [0])]

        def attempt():
            path = video if job == "index" else image
            return frames() if job == "frames" else getattr(reader, job)(path)

        limits = worker.rlimit(resource.RLIMIT_NOFILE)
        worker.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(OutOfResources, match="Too many open files"):
            await attempt()
        worker.rlimit(resource.RLIMIT_NOFILE, limits)
        assert await attempt()
        assert new_workers() == [worker]


async def test_a_worker_that_cannot_be_started_costs_one_read(tmp_path, new_workers, monkeypatch):
    async def refuse(*arguments, **options):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    path = clip(tmp_path / "clip.mp4")
    async with open_reader("pyav", cores=1) as reader:
        new_workers()[0].kill()
        with monkeypatch.context() as patch:
            patch.setattr(asyncio, "create_subprocess_exec", refuse)
            for _ in range(2):
                descriptors = psutil.Process().num_fds()
                with pytest.raises(OutOfResources, match="cannot be started now"):
                    await reader.index(path)
        assert psutil.Process().num_fds() <= descriptors
        assert len(await read(reader, path)) == 8
