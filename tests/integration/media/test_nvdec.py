"""The GPU decoders: on a real GPU where there is one, and otherwise on the stand-ins."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from telecine_media.backends.pyav.nvdec import NvdecDecoder
from telecine_media.errors import CannotStart, InvalidRequest
from telecine_media.reader import MediaReader, open_reader
from tests.support import cuda_stand_in, nvdec_stand_in
from tests.support.media import clip, damaged_copies

with_nvdec = pytest.mark.skipif(bool(NvdecDecoder.missing_from_host()), reason="needs NVDEC")
without_nvdec = pytest.mark.skipif(not NvdecDecoder.missing_from_host(), reason="has NVDEC")


def run_on_stand_ins(folder, file, *options):
    """A process loads its driver once, so these tests need a pytest of their own."""
    env = os.environ | cuda_stand_in.environment(folder / "events")
    env |= nvdec_stand_in.environment(folder)
    env["PYTHONPATH"] += f"{os.pathsep}{nvdec_stand_in.LIBRARIES}"
    env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    command += [f"--basetemp={folder / 'tests'}", Path(__file__).with_name(file)]
    assert subprocess.run(command, env=env).returncode == 0


@without_nvdec
def test_the_gpu_decoders_on_the_stand_ins(tmp_path):
    run_on_stand_ins(tmp_path, "on_stand_ins.py")


@without_nvdec
@pytest.mark.full
def test_their_conformance_on_the_stand_ins(tmp_path):
    run_on_stand_ins(tmp_path, "test_conformance.py", "-k", "nvdec or dali or decord")


@without_nvdec
async def test_without_a_driver_auto_leaves_it_out_and_naming_it_fails():
    async with open_reader("auto") as reader:
        assert reader.video_decoders == ["pyav"]
    with pytest.raises(CannotStart, match="libnvcuvid"):
        async with open_reader("nvdec"):
            pass


async def planes(reader, path, count):
    index = await reader.index(path)
    read = reader.frames(path, index, index.spread_evenly(count))
    return [frame async for frame in read], read.decoder


@with_nvdec
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
async def test_its_planes_are_the_cpus_to_the_bit(tmp_path, codec):
    path = clip(tmp_path / "clip.mp4", 600, codec=codec, size=(320, 180))
    async with open_reader("nvdec", want_planes=True, pin_memory=True) as reader:
        frames, decoder = await planes(reader, path, 80)
        expected, _ = await planes(MediaReader(reader.pool, ["pyav"], True), path, 80)
    assert decoder == "nvdec"
    assert all(frame.is_cuda for frame in frames)
    assert all(ours.cpu().equal(theirs) for ours, theirs in zip(frames, expected, strict=True))


@with_nvdec
async def test_it_reports_damage_that_it_conceals(tmp_path, caplog):
    async with open_reader("nvdec") as reader:
        for path in damaged_copies(clip(tmp_path / "clip.mp4"), bytes(range(64, 192))):
            with suppress(InvalidRequest):
                await planes(reader, path, 60)
    assert "NVDEC met an error" in caplog.text
