"""Whatever the shortcuts, the frames are those of a plain decode from the start."""

import random

import numpy as np
import pytest

from telecine_server import limits, metrics
from telecine_server.decode.pyav import packets
from telecine_server.decode.pyav.probe import probe
from telecine_server.timing import Stopwatch
from tests.support.media import clip, decode_from_start, remux


def x264(parameters):
    return {"options": {"x264-params": f"keyint=15:scenecut=0:bframes=3:b-adapt=0:{parameters}"}}


def x265(parameters):
    settings = f"log-level=none:keyint=15:scenecut=0:bframes=7:b-adapt=0:{parameters}"
    return {"codec": "libx265", "options": {"x265-params": settings}}


ENCODED = {
    "pyramid.mp4": x264("b-pyramid=normal"),
    "open-gop.mp4": x264("open-gop=1"),
    "open-gop.mkv": x264("open-gop=1"),
    "open-gop.ts": x264("open-gop=1"),
    "intra-refresh.mp4": x264("intra-refresh=1:bframes=0"),
    "interlaced.ts": x264("interlaced=1"),
    "b-frames.avi": x264("b-pyramid=normal"),
    "b-frames.flv": x264("b-pyramid=normal"),
    "b-frames.mov": x264("b-pyramid=normal"),
    "raw.h264": x264("b-pyramid=normal"),
    "fragmented.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "negative-offsets.mp4": {"container_options": {"movflags": "negative_cts_offsets"}},
    "odd-444.mp4": {"size": (191, 157), "pixel_format": "yuv444p"},
    "10-bit.mp4": {"pixel_format": "yuv420p10le"},
    "one-frame.mp4": {"count": 1},
    "hevc.mp4": x265("open-gop=1"),
    "hevc.ts": x265("open-gop=1"),
    "hevc-layers.mp4": x265("temporal-layers=3:bframes=3"),
    "vp8.webm": {"codec": "libvpx", "options": {"g": "15", "auto-alt-ref": "1"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "15", "cpu-used": "8"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "15", "preset": "12"}},
    "mpeg4.mp4": {"codec": "mpeg4"},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg2.ts": {"codec": "mpeg2video", "fps": 25, "options": {"g": "15", "bf": "2"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "fps": 25, "options": {"g": "15", "bf": "2"}},
    "animation.gif": {"codec": "gif", "pixel_format": "rgb8", "options": {}},
}
REMUXED = {
    "trimmed-in-first-gop.mp4": {"retime": lambda frame: frame - 7},
    "trimmed-past-first-gop.mp4": {"retime": lambda frame: frame - 22},
    "late-start.mp4": {"retime": lambda frame: frame + 500},
    "late-start.ts": {"retime": lambda frame: frame + 500},
    "variable-rate.mp4": {"retime": lambda frame: frame + max(frame - 20, 0) ** 2 / 8},
    "variable-rate.mkv": {"retime": lambda frame: frame + max(frame - 20, 0) ** 2 / 8},
    "starts-mid-gop.ts": {"skip": 6},
    "sideways.mp4": {"rotation": 90},
    "upside-down.mp4": {"rotation": 180},
}


async def assert_exact(reader, path):
    index = await reader.index(path)
    count = index.frame_count
    choose = random.Random(0)
    selections = [index.spread_evenly(7), sorted(choose.sample(range(count), min(count, 12)))]
    if count <= 130 and index.track.width < 1000:
        selections += [list(range(count)), *([frame] for frame in range(min(count, 35)))]
    plain_count, plain = decode_from_start(path, {0}.union(*selections))
    assert count == plain_count
    for indices in selections:
        frames = [frame async for frame in reader.frames(path, index, indices, "pyav", Stopwatch())]
        for number, frame in zip(indices, frames, strict=True):
            assert frame.shape == (index.track.height, index.track.width, 3)
            assert np.array_equal(frame, plain[number][0]), f"frame {number} of {indices}"
        if index.track.seekable:
            times = [plain[number][1] - plain[0][1] for number in indices]
            assert index.timestamps(indices) == pytest.approx(times)


@pytest.mark.parametrize("name", ENCODED)
async def test_codecs_and_containers(reader, tmp_path, name):
    await assert_exact(reader, clip(tmp_path / name, **ENCODED[name]))


@pytest.mark.parametrize("name", REMUXED)
async def test_edited_files(reader, tmp_path, name):
    source = clip(tmp_path / "source.mp4", 150, **x264("b-pyramid=normal"))
    await assert_exact(reader, remux(source, tmp_path / name, **REMUXED[name]))


async def test_recordings_joined_end_to_end(reader, tmp_path):
    parts = [clip(tmp_path / f"{seed}.ts", 30, seed=seed).read_bytes() for seed in (1, 2)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    await assert_exact(reader, tmp_path / "joined.ts")


async def test_real_videos(reader, real_data):
    videos = [path for path in sorted((real_data / "videos").iterdir()) if path.suffix != ".md"]
    assert videos
    for path in videos:
        await assert_exact(reader, path)


async def test_order_holds_when_little_can_be_read_ahead(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "READ_AHEAD_BYTES", 1)
    await assert_exact(reader, clip(tmp_path / "clip.mp4"))


@pytest.mark.parametrize(
    ("encoding", "most"), [(x264("b-pyramid=normal"), 9), (x265("open-gop=0"), 6)]
)
async def test_only_one_runs_referenced_frames_are_decoded(reader, tmp_path, encoding, most):
    path = clip(tmp_path / "clip.mp4", **encoding)
    decoded = metrics.FRAMES_DECODED.labels("pyav")._value
    before, index = decoded.get(), await reader.index(path)
    assert [_ async for _ in reader.frames(path, index, [44], "pyav", Stopwatch())]
    assert 2 <= decoded.get() - before <= most  # Of the 15 from keyframe 30.


def test_an_mp4_is_indexed_without_demuxing_it(tmp_path, monkeypatch):
    path, demuxed, collect = clip(tmp_path / "clip.mp4", 900), [], packets._collect

    def counting(stream):
        return collect(demuxed.append(packet) or packet for packet in stream)

    monkeypatch.setattr(packets, "_collect", counting)
    assert probe(str(path)).frame_count == 900
    assert len(demuxed) < 200
