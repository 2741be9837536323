"""Files that cannot be read."""

import os
import wave

import av
import numpy as np
import pytest

from telecine_media.errors import InvalidRequest, OverLimit
from tests.support.media import clip

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def read(reader, path, count=8):
    index = await reader.index(path)
    frames = reader.frames(path, index, index.spread_evenly(count))
    return [frame async for frame in frames]


@pytest.mark.parametrize("content", [b"", b"plain text\n" * 100, bytes(5000)])
async def test_a_file_that_is_no_video(reader, tmp_path, content):
    (tmp_path / "file.mp4").write_bytes(content)
    with pytest.raises(InvalidRequest, match="not a readable video"):
        await read(reader, tmp_path / "file.mp4")


async def test_audio_alone(reader, tmp_path):
    with wave.open(str(tmp_path / "audio.wav"), "wb") as audio:
        audio.setparams((1, 2, 8000, 0, "NONE", ""))
        audio.writeframes(bytes(16000))
    with av.open(tmp_path / "audio.wav") as source, av.open(tmp_path / "audio.mkv", "w") as target:
        stream = target.add_stream("flac", rate=8000)
        for frame in *source.decode(audio=0), None:
            target.mux(stream.encode(frame))
    with pytest.raises(InvalidRequest, match="no video track"):
        await read(reader, tmp_path / "audio.mkv")


@pytest.mark.parametrize(("flags", "cause"), [("faststart", "truncated"), ("0", "incomplete")])
async def test_a_download_cut_short(reader, tmp_path, flags, cause):
    path = clip(tmp_path / "clip.mp4", container_options={"movflags": flags})
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(InvalidRequest, match=cause):
        await read(reader, path)


async def test_damage_is_reported_and_the_next_video_is_unharmed(reader, tmp_path):
    good = clip(tmp_path / "good.mp4")
    expected, content = await read(reader, good), bytearray(good.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 2000] = bytes(2000)
    (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(InvalidRequest, match=r"damaged|cannot be decoded"):
        await read(reader, tmp_path / "bad.mp4", 60)
    assert np.array_equal(await read(reader, good), expected)


async def test_a_frame_over_the_size_limit(reader, tmp_path):
    with pytest.raises(OverLimit, match="8200x16"):
        await read(reader, clip(tmp_path / "wide.mp4", 1, size=(8200, 16)))


async def test_a_playlist_cannot_open_another_file(reader, tmp_path):
    clip(tmp_path / "private.mp4")
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(InvalidRequest, match="not a readable video"):
        await read(reader, tmp_path / "list")


async def test_a_file_replaced_in_place_is_opened_again(reader, tmp_path):
    expected = await read(reader, clip(tmp_path / "other.mp4", seed=2))
    path = clip(tmp_path / "clip.mp4", seed=1)
    await read(reader, path)
    path.write_bytes((tmp_path / "other.mp4").read_bytes())
    assert np.array_equal(await read(reader, path), expected)
