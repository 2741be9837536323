from dataclasses import replace

import av
import numpy as np
import pytest

from telecine_server.decode.pyav.cpu import CpuDecoder
from telecine_server.decode.pyav.nvdec import NvdecDecoder
from telecine_server.decode.reader import MediaReader
from telecine_server.decode.startup import open_reader
from telecine_server.errors import CannotStart
from tests.support.media import clip, pictures, plain_index

TRACK = plain_index([0]).track


def test_its_planes_are_the_cpu_decoders():
    """NVDEC's planes come out through DLPack just as these host planes do."""
    planar = av.VideoFrame.from_ndarray(next(pictures(1))).reformat(format="yuv420p")
    ours = NvdecDecoder().convert(planar.reformat(format="nv12"), TRACK, planes=True)
    assert np.array_equal(ours, CpuDecoder().convert(planar, TRACK, planes=True))


@pytest.mark.parametrize(
    "change", [{"codec": "av1"}, {"pixel_format": "yuv420p10le"}, {"stored_width": 191}]
)
def test_it_refuses_what_it_cannot_decode_exactly(change):
    assert NvdecDecoder.refusal(TRACK, True) is None
    assert str(*change.values()) in NvdecDecoder.refusal(replace(TRACK, **change), True)


@pytest.mark.skipif(not NvdecDecoder.missing_from_host(), reason="this host has NVDEC")
async def test_without_a_driver_auto_leaves_it_out_and_naming_it_fails():
    async with open_reader("auto") as reader:
        assert reader.video_decoders == ["pyav"]
    with pytest.raises(CannotStart, match="libnvcuvid"):
        async with open_reader("nvdec"):
            pass


@pytest.mark.skipif(bool(NvdecDecoder.missing_from_host()), reason="needs NVDEC")
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
async def test_it_shares_a_video_with_the_cpu_to_the_bit(tmp_path, codec):
    path = clip(tmp_path / "clip.mp4", 600, codec=codec, size=(320, 240))
    async with open_reader("auto", want_planes=True, pin_memory=True) as reader:
        index = await reader.index(path)
        indices = index.spread_evenly(80)
        mixed = [frame async for frame in reader.frames(path, index, indices)]
        on_cpu = MediaReader(reader.pool, ["pyav"], True).frames(path, index, indices)
        expected = [frame async for frame in on_cpu]
    assert {frame.device.type for frame in mixed} == {"cuda", "cpu"}
    assert all(frame.is_cuda or frame.is_pinned() for frame in mixed)
    assert all(ours.cpu().equal(theirs) for ours, theirs in zip(mixed, expected, strict=True))
