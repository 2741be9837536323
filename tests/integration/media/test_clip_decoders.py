"""The parts of DALI's and decord's GPU paths that the real libraries can run on a CPU."""

import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest

from telecine_media.backends.dali import DaliDecoder, read_clip
from telecine_media.backends.decord import DecordDecoder
from telecine_media.backends.pyav.clips import cut_clip
from telecine_media.backends.pyav.probe import probe
from telecine_media.backends.pyav.source import Source
from telecine_media.errors import InvalidRequest
from telecine_media.reader import open_reader
from tests.support.media import clip, decode_from_start, remux


def one_run(path, indices, uncrop=False):
    index = probe(str(path))
    return cut_clip(Source(str(path), index.track), *index.runs(indices), uncrop)


@pytest.mark.skipif(bool(DaliDecoder.missing_from_host()), reason="needs DALI")
def test_dalis_reader_gives_the_wanted_frames_of_each_new_clip(tmp_path):
    path = clip(tmp_path / "clip.webm", 45, codec="libvpx-vp9", options={"g": "15"})
    plain = np.array([frame for frame, _ in decode_from_start(path)[1].values()], int)
    for indices in [15, 16], [30, 37, 44]:
        frames = (np.array(frame) for frame in read_clip(one_run(path, indices), on_gpu=False))
        assert [np.abs(plain - frame).mean((1, 2, 3)).argmin() for frame in frames] == indices
    with pytest.raises(RuntimeError):
        list(read_clip(one_run(path, [16])._replace(wanted=[1, 9]), on_gpu=False))


@pytest.mark.parametrize("name", ["clip.mp4", "clip.ts", "clip.flv", "clip.mkv"])
def test_an_uncropped_clip_shows_its_whole_coded_picture(tmp_path, name):
    path = remux(clip(tmp_path / "source.mp4", 30, size=(200, 152)), tmp_path / name)
    cut = one_run(path, [20], uncrop=True)
    (tmp_path / "cut.mp4").write_bytes(cut.data)
    frame, _ = decode_from_start(tmp_path / "cut.mp4")[1][cut.wanted[0]]
    assert frame.shape[:2] == cut.size == (160, 208)
    assert np.array_equal(frame[:152, :200], decode_from_start(path)[1][20][0])


@pytest.mark.skipif(bool(DecordDecoder.missing_from_host()), reason="needs decord")
async def test_decord_never_repeats_a_frame(tmp_path):
    path = clip(tmp_path / "clip.mp4", 15, options={"bf": "0", "threads": "1"})
    with av.open(path) as container:
        last = max(packet.pos for packet in container.demux(video=0) if packet.size)
    content = bytearray(path.read_bytes())
    content[last + 4] = 10  # The last picture's unit becomes an "end of sequence".
    path.write_bytes(content)
    async with open_reader("decord", budget=None) as reader:
        with pytest.raises(InvalidRequest, match="duplicate frames"):
            [frame async for frame in reader.frames(path, await reader.index(path), range(15))]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_kernel_for_decord_compiles_and_exports_its_mark(tmp_path):
    source, built = Path(__file__).parents[3] / "deploy/decord_planes.cu", tmp_path / "planes.so"
    flags = "-shared", "-Xcompiler", "-fPIC,-fvisibility=hidden"
    subprocess.run(["nvcc", *flags, source, "-o", built], check=True)
    assert b"telecine_gives_planes" in subprocess.check_output(["nm", "-D", built])
