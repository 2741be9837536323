from dataclasses import replace

import av
import numpy as np
import pytest

from telecine_server.decode.index import Track
from telecine_server.decode.pyav.cpu import CpuDecoder
from telecine_server.decode.pyav.nvdec import NvdecDecoder
from telecine_server.decode.startup import check_against_reference, on_host, open_reader
from telecine_server.errors import CannotStart
from telecine_server.timing import Stopwatch
from tests.support.media import clip, decode_from_start, pictures

TRACK = Track(0, "h264", "yuv420p", 192, 160, 0, (1, 10), 1, True)


@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", [1, 2, 6, 9], ids=["bt709", "unset", "bt601", "bt2020"])
def test_its_colours_are_the_cpu_decoders(matrix, color_range, turns):
    """NVDEC's planes come out through DLPack just as these host planes do."""
    planar = av.VideoFrame.from_ndarray(next(pictures(1))).reformat(format="yuv420p")
    interleaved = planar.reformat(format="nv12")
    for frame in planar, interleaved:
        frame.colorspace, frame.color_range = matrix, color_range
    track = replace(TRACK, quarter_turns=turns)
    ours = NvdecDecoder().convert(interleaved, track).numpy().astype(int)
    assert np.abs(ours - CpuDecoder().convert(planar, track)).max() <= 3


@pytest.mark.parametrize(
    "change", [{"codec": "av1"}, {"pixel_format": "yuv420p10le"}, {"stored_width": 191}]
)
def test_it_refuses_what_it_cannot_decode_exactly(change):
    assert NvdecDecoder.refusal(TRACK) is None
    assert str(*change.values()) in NvdecDecoder.refusal(replace(TRACK, **change))


@pytest.mark.skipif(not NvdecDecoder.missing_from_host(), reason="this host has NVDEC")
async def test_without_a_driver_auto_leaves_it_out_and_naming_it_fails():
    async with open_reader("auto") as reader:
        assert reader.video_decoders == ["pyav"]
        await check_against_reference(reader, "pyav")
    with pytest.raises(CannotStart, match="libnvcuvid"):
        async with open_reader("nvdec"):
            pass


@pytest.mark.gpu
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
async def test_its_frames_stay_on_the_device_and_match(tmp_path, codec):
    path = clip(tmp_path / "clip.mp4", codec=codec, size=(320, 240))
    async with open_reader("nvdec") as reader:
        index = await reader.index(path)
        indices = index.spread_evenly(9)
        frames = [f async for f in reader.frames(path, index, indices, "nvdec", Stopwatch())]
    _, plain = decode_from_start(path)
    for number, frame in zip(indices, frames, strict=True):
        assert frame.is_cuda
        assert np.abs(on_host(frame).astype(int) - plain[number][0]).max() <= 3
