"""How a video's decoding is cut down, shared out and put back in order."""

import os

import numpy as np
import psutil
import pytest

from telecine_media import limits
from telecine_media.export import thumbnails
from telecine_media.reader import open_reader
from telecine_server import metrics
from tests.support.media import clip, decode_from_start, x264, x265

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def assert_every_frame(reader, path):
    index = await reader.index(path)
    read = reader.frames(path, index, range(index.frame_count))
    expected = [frame for frame, _ in decode_from_start(path)[1].values()]
    assert np.array_equal([frame async for frame in read], expected)


async def test_order_holds_when_little_can_be_read_ahead(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "READ_AHEAD_BYTES", 1)
    await assert_every_frame(reader, clip(tmp_path / "clip.mp4"))


@pytest.mark.parametrize(
    ("encoding", "most"), [(x264("b-pyramid=normal"), 9), (x265("open-gop=0"), 6)]
)
async def test_only_one_runs_referenced_frames_are_decoded(reader, tmp_path, encoding, most):
    path = clip(tmp_path / "clip.mp4", **encoding)
    decoded = metrics.FRAMES_DECODED.labels("pyav")._value
    before, index = decoded.get(), await reader.index(path)
    assert [_ async for _ in reader.frames(path, index, [44])]
    assert 2 <= decoded.get() - before <= most  # Of the 15 from keyframe 30.


async def test_only_decoding_for_answers_is_counted(reader, tmp_path):
    path = clip(tmp_path / "clip.mp4", 20)
    counters = [each.labels("pyav")._value for each in (metrics.DECODES, metrics.FRAMES_USED)]
    decodes, used = (counter.get() for counter in counters)
    assert len(await thumbnails(reader, path, [19, 0, 19], 32)) == 3
    assert [counter.get() for counter in counters] == [decodes, used]
    assert len([_ async for _ in reader.frames(path, await reader.index(path), [0, 19])]) == 2
    assert [counter.get() for counter in counters] == [decodes + 1, used + 2]


async def test_workers_yield_the_cores_to_the_server():
    """Linux compares niceness only within a session."""
    before = set(psutil.Process().children())
    async with open_reader("pyav"):
        started = [each.pid for each in set(psutil.Process().children()) - before]
        assert {os.getsid(pid) for pid in started} == {os.getsid(0)}
        assert all(os.getpriority(os.PRIO_PROCESS, pid) > os.nice(0) for pid in started)
        assert os.getpgrp() not in map(os.getpgid, started)
