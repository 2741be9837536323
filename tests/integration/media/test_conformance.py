"""Every decoder gives the frames of a plain decode from the start, or says that it cannot."""

import os
import random
from contextlib import AsyncExitStack
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pytest
import pytest_asyncio

from telecine_media.backends.base import DECODERS, decoder_class
from telecine_media.errors import InvalidRequest
from telecine_media.frame import host_rgb
from telecine_media.reader import open_reader
from tests.support.media import (
    BARS,
    add_cover_and_track,
    clip,
    colour_bars,
    decode_from_start,
    remux,
    x264,
    x265,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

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
    "even-not-aligned.mp4": {"size": (194, 162)},
    "odd.webm": {"size": (191, 157), "codec": "libvpx-vp9"},
    "10-bit.mp4": {"pixel_format": "yuv420p10le"},
    "one-frame.mp4": {"count": 1},
    "hevc.mp4": x265("open-gop=1"),
    "hevc.ts": x265("open-gop=1"),
    "hevc-layers.mp4": x265("temporal-layers=3:bframes=3"),
    "vp8.webm": {"codec": "libvpx", "options": {"g": "15", "auto-alt-ref": "1"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "15", "cpu-used": "8"}},
    "vp9.mp4": {
        "codec": "libvpx-vp9",
        "options": {"g": "15", "auto-alt-ref": "1", "cpu-used": "4"},
    },
    "few-frames.webm": {"codec": "libvpx-vp9", "count": 3},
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
    "sideways-vp9.mp4": {"rotation": -90},
    "trimmed-vp9.mp4": {"retime": lambda frame: frame - 7},
    "upside-down.mp4": {"rotation": 180},
}


LUMA = [0.299, 0.587, 0.114]

# What a decoder may not refuse, on a CPU or a GPU.
REQUIRED = {
    "nvdec": ("pyramid.mp4", "open-gop.ts", "hevc.mp4", "vp9.webm", "sideways.mp4"),
    "dali": ("vp9.webm", "vp9.mp4", "few-frames.webm", "sideways-vp9.mp4", "trimmed-vp9.mp4"),
    "decord": (
        "pyramid.mp4",
        "late-start.ts",
        "hevc.mp4",
        "trimmed-in-first-gop.mp4",
        "sideways.mp4",
    ),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def reader_of():
    """Starts each decoder once, for the first test that uses it."""
    readers = {}
    async with AsyncExitStack() as stack:

        async def get(decoder):
            name, *planes = decoder.split()
            if missing := decoder_class(name).missing_from_host():
                pytest.skip(missing)
            if decoder not in readers:
                opening = open_reader(name, want_planes=True if planes else None)
                readers[decoder] = await stack.enter_async_context(opening)
            return readers[decoder]

        yield get


@pytest_asyncio.fixture(loop_scope="module")
async def reader(reader_of, decoder):
    return await reader_of(decoder)


# As a test's outermost mark, it has the decoders take a file in turn, and share its plain decode.
each_decoder = pytest.mark.parametrize("decoder", [*DECODERS, "pyav planes"])
plain_decode = lru_cache(1)(decode_from_start)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Writes each file of ENCODED and REMUXED once."""
    folder = tmp_path_factory.mktemp("videos")

    @cache
    def source(name):
        return clip(folder / f"source-{name}", 150, **ENCODED[name])

    @cache
    def write(name):
        if name in ENCODED:
            return clip(folder / name, **ENCODED[name])
        original = source("vp9.mp4" if "vp9" in name else "pyramid.mp4")
        return remux(original, folder / name, **REMUXED[name])

    return write


async def read(reader, path, index, indices):
    """None if the decoder refuses, as it may for what is not required of it."""
    (name,) = reader.video_decoders
    try:
        reading = reader.frames(path, index, indices)
        frames = [f if isinstance(f, np.ndarray) else f.cpu().numpy() async for f in reading]
    except InvalidRequest as error:
        assert name != "pyav" and path.name not in REQUIRED[name], error
        assert any(why in str(error) for why in ("does not decode", "colours", "keyframes"))
        return None
    assert reading.decoder == name or path.name not in REQUIRED[name], "the CPU took over"
    return frames


async def assert_conforms(reader, path):
    index = await reader.index(path)
    count = index.frame_count
    choose = random.Random(0)
    selections = [index.spread_evenly(7), sorted(choose.sample(range(count), min(count, 12)))]
    if count <= 150 and index.track.width < 700:
        selections += [list(range(count)), *([frame] for frame in range(min(count, 35)))]
    plain_count, plain = plain_decode(path, frozenset({0}.union(*selections)))
    assert count == plain_count
    checked = {}
    for indices in selections:
        frames = await read(reader, path, index, indices)
        if frames is None:
            continue
        for number, frame in zip(indices, frames, strict=True):
            if np.array_equal(frame, checked.get(number)):
                continue  # An earlier selection gave these very bytes.
            rgb, expected = host_rgb(frame, index.track), plain[number][0]
            assert rgb.shape == (index.track.height, index.track.width, 3)
            if reader.plan_decode(index.track).colour == "pyav-cpu":
                assert np.array_equal(rgb, expected), f"frame {number} of {indices}"
            else:  # swscale rounds down by a level or two, and DALI interpolates chroma.
                difference = rgb.astype(np.int16) - expected
                assert np.abs(difference @ LUMA).mean() < 2.2, f"frame {number} of {indices}"
                assert np.abs(difference).mean() < 4
            checked[number] = frame
        if index.track.seekable:
            times = [plain[number][1] - plain[0][1] for number in indices]
            assert index.timestamps(indices) == pytest.approx(times)


async def test_the_tolerance_tells_neighbouring_frames_apart(tmp_path):
    _, plain = decode_from_start(clip(tmp_path / "clip.mp4"))
    steps = np.diff([frame.astype(int) for frame, _ in plain.values()], axis=0)
    assert np.abs(steps @ LUMA).mean((1, 2)).min() > 2.5


@each_decoder
@pytest.mark.parametrize("name", [*ENCODED, *REMUXED])
async def test_codecs_containers_and_edits(reader, video, name):
    await assert_conforms(reader, video(name))


@each_decoder
async def test_recordings_joined_end_to_end(reader, tmp_path):
    parts = [clip(tmp_path / f"{seed}.ts", 30, seed=seed).read_bytes() for seed in (1, 2)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    await assert_conforms(reader, tmp_path / "joined.ts")


@each_decoder
async def test_cover_art_and_a_second_track(reader, tmp_path):
    path = add_cover_and_track(clip(tmp_path / "main.mp4"), tmp_path / "tracks.mp4")
    assert (await reader.index(path)).frame_count == 60
    await assert_conforms(reader, path)


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
@pytest.mark.parametrize("full_range", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", ["bt601", "bt709", "bt2020"])
@each_decoder
async def test_colours_are_those_that_were_encoded(reader, tmp_path, matrix, full_range, codec):
    path = colour_bars(tmp_path / "bars.mp4", matrix, full_range, codec)
    index = await reader.index(path)
    for frame in await read(reader, path, index, [1]) or []:
        assert np.abs(host_rgb(frame, index.track)[80, 16::32].astype(int) - BARS).max() <= 5


def real_videos():
    """With no data there is still one case, which skips, or fails if the folder is empty."""
    folder = Path(os.environ.get("TELECINE_TEST_DATA", ""), "videos")
    return sorted(path.name for path in folder.glob("*") if path.suffix != ".md") or ["missing"]


@each_decoder
@pytest.mark.parametrize("name", real_videos())
async def test_real_videos(reader, real_data, name):
    await assert_conforms(reader, real_data / "videos" / name)
