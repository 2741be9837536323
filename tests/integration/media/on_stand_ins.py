"""The GPU decoders on the stand-ins for the driver and for torch. test_nvdec.py runs this file."""

import asyncio
import gc
import logging
import os
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from telecine_media import limits
from telecine_media.backends.pyav import internals
from telecine_media.errors import CannotStart, InvalidRequest
from telecine_media.frame import host_rgb
from telecine_media.limits import MAX_DEVICE_BUDGET, MIN_DEVICE_BUDGET
from telecine_media.reader import MediaReader, open_reader
from telecine_media.workers.scheduler import Scheduler
from telecine_server import metrics
from tests.support import nvdec_stand_in
from tests.support.cuda_stand_in import events
from tests.support.media import BARS, clip, colour_bars, damaged_copies, plain_index, remux, x265

AV1 = {"codec": "libsvtav1", "options": {"g": "15", "preset": "12"}}
VP9 = {"codec": "libvpx-vp9", "options": {"g": "15", "cpu-used": "8"}}
MAP, DECODE = "cuvidMapVideoFrame64", "cuvidDecodePicture"


@pytest.fixture
def driver():
    state = nvdec_stand_in.state()
    state.reset()
    return state


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return clip(tmp_path_factory.mktemp("video") / "clip.mp4", 150, size=(200, 152))


@pytest.fixture
def fast_gpu(monkeypatch):
    """auto gives NVDEC a job whenever it is free."""
    monkeypatch.setattr(Scheduler, "_finishes_within", lambda *_: True)


@asynccontextmanager
async def opened(decoder="nvdec", **options):
    async with open_reader(
        decoder, True, True, observer=metrics.DecodeMetrics(), **options
    ) as reader:
        yield reader


async def read(reader, path, count=20):
    index = await reader.index(path)
    reading = reader.frames(path, index, index.spread_evenly(count))
    return [frame async for frame in reading], reading.decoder


async def decoders_of_right_frames(reader, path, count=20):
    frames, decoders = await read(reader, path, count)
    expected, _ = await read(MediaReader(reader.pool, ["pyav"], True), path, count)
    assert all(ours.cpu().equal(theirs) for ours, theirs in zip(frames, expected, strict=True))
    return decoders


def gpu_processes():
    children = psutil.Process().children()
    return [child for child in children if {"nvdec", "dali", "decord"} & {*child.cmdline()}]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def card_with_room_for(surfaces):
    """A budget with about that many of the test clips' surfaces, and the start-up check's too."""
    context, slots = 256 * 2**20 + 58 * 1536 * 1024, 2 * 2 * 2**20
    return MAX_DEVICE_BUDGET._replace(worker=context + slots + surfaces * 256 * 192 * 3 // 2)


@pytest.mark.parametrize("engines", [1, 5])
async def test_one_process_has_a_thread_and_a_stream_for_each_engine(driver, video, engines):
    driver.engines = engines
    async with opened() as reader:
        assert (reader.pool.sizes["nvdec"], reader.pool.on_gpu["nvdec"]) == (engines, True)
        (process,) = gpu_processes()
        assert not any("libtorch" in mapped.path for mapped in process.memory_maps())
        assert driver.contexts <= 2  # The server's own may be older than this test.
        assert driver.calls("cuStreamCreate") == engines
        driver.inject(DECODE, "hangs")
        reading = asyncio.create_task(decoders_of_right_frames(reader, video))
        await until(lambda: driver.stalled == engines)
        driver.inject(DECODE, "works")
        assert await reading == "nvdec"
        assert driver.default_stream_uses == 0
        assert driver.calls("cuStreamSynchronize") == driver.calls("cuMemcpyAsync")
    assert not process.is_running()


async def test_only_wanted_frames_are_mapped(driver, video, tmp_path):
    # AV1's hidden frames are mapped too, since a wanted packet may show one.
    cases = [(video, 20), (clip(tmp_path / "hevc.mp4", 150, **x265("open-gop=1")), 20)]
    cases += [(clip(tmp_path / "vp9.webm", 150, **VP9), 20)]
    cases += [(clip(tmp_path / "av1.mp4", 150, **AV1), 125)]
    async with opened() as reader:
        for path, most in cases:
            maps, pictures = driver.calls(MAP), driver.calls(DECODE)
            counted = metrics.FRAMES_DECODED.labels("nvdec")._value
            counted.set(0)
            assert await decoders_of_right_frames(reader, path) == "nvdec"
            assert 20 <= driver.calls(MAP) - maps <= most, path.name
            assert 40 < counted.get() <= driver.calls(DECODE) - pictures


async def test_it_refuses_what_it_or_the_card_cannot_decode(driver):
    driver.av1 = False
    async with opened() as reader:
        for change in {"codec": "av1"}, {"pixel_format": "yuv420p10le"}, {"stored_width": 191}:
            with pytest.raises(InvalidRequest, match=str(*change.values())):
                reader.plan_decode(plain_index([0], **change).track)


def test_another_pyav_is_refused(monkeypatch):
    internals.check()
    monkeypatch.setattr("av.__version__", "18.2.0")
    with pytest.raises(CannotStart, match=r"not 18\.2\.0"):
        internals.check()


async def test_frames_are_safe_on_the_default_stream_and_never_wait_for_it(
    driver, video, monkeypatch
):
    default, recorded = torch.cuda.default_stream(), []
    monkeypatch.setattr(default, "synchronize", lambda: pytest.fail("it waited for the tower"))
    monkeypatch.setattr(torch.cuda, "synchronize", default.synchronize)
    kind = type(torch.empty(1, device="cuda"))
    monkeypatch.setattr(kind, "record_stream", lambda _, stream: recorded.append(stream))
    folder = Path(os.environ[events.FOLDER_VARIABLE])
    async with opened() as reader:
        recorded.clear()
        before = len(events.read(folder))
        frames, _ = await read(reader, video)
    assert all(frame.is_cuda for frame in frames)
    assert recorded == [default] * 20
    assert [event.kind for event in events.read(folder)[before:]] == [events.SYNC] * 20


async def test_a_cancel_leaves_the_process_and_its_decoders_alone(driver, video):
    async with opened() as reader:
        await read(reader, video)
        (process,), made = gpu_processes(), driver.calls("cuvidCreateDecoder")
        for function in "cuMemcpy2DAsync_v2", "cuMemcpyAsync", DECODE:
            maps = driver.calls(MAP)
            driver.inject(function, "hangs", after=3)
            reading = asyncio.create_task(read(reader, video, 150))
            await until(lambda: driver.stalled == 2)
            reading.cancel()
            await asyncio.wait([reading])
            driver.inject(function, "works")
            await reader.pool.drain()
            assert driver.calls(MAP) - maps < 30  # The two jobs had 15 frames each.
            assert await decoders_of_right_frames(reader, video) == "nvdec"
        assert gpu_processes() == [process]
        assert driver.calls("cuvidCreateDecoder") == made


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (DECODE, "crashes"),
        (MAP, "hangs"),
        ("cuStreamSynchronize", "fails"),
        ("cuMemcpyAsync", "fails"),
    ],
)
async def test_the_cpu_takes_over_and_a_broken_worker_is_replaced(
    driver, video, caplog, function, fault
):
    counters = metrics.DECODER_FALLBACKS, metrics.DECODER_RESTARTS
    before = [counter.labels("nvdec")._value.get() for counter in counters]
    async with opened() as reader:
        (broken,) = gpu_processes()
        driver.inject(function, fault, after=5, count=1)
        reader.pool.stall_timeout_s = 3 if fault == "hangs" else 60
        assert "pyav" in await decoders_of_right_frames(reader, video)
        reader.pool.stall_timeout_s = 60
        await until(lambda: not reader.pool.scheduler.down)
        assert not broken.is_running()
        assert await decoders_of_right_frames(reader, video) == "nvdec"
    assert "pyav takes over clip.mp4" in caplog.text
    assert "decoder nvdec is restarting" in caplog.text
    assert [counter.labels("nvdec")._value.get() - 1 for counter in counters] == before


async def test_a_failed_context_is_told_from_a_bad_file_and_the_cpu_goes_on(driver, video, caplog):
    async with opened() as reader:
        for function in DECODE, "cuCtxSynchronize", "cuIpcOpenMemHandle_v2":
            driver.inject(function, "fails")
        assert await decoders_of_right_frames(reader, video) == "pyav"
        await until(lambda: "does not start: cuIpcOpenMemHandle" in caplog.text)
        assert await decoders_of_right_frames(reader, video) == "pyav"
        driver.reset()
        await until(lambda: not reader.pool.scheduler.down)
        assert await decoders_of_right_frames(reader, video) == "nvdec"


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        ("cuInit", "fails"),
        ("cuIpcGetMemHandle", "fails"),
        ("cuIpcOpenMemHandle_v2", "fails"),
        ("cuvidCreateDecoder", "crashes"),
    ],
)
async def test_a_failure_at_start_up_leaves_it_out(driver, video, caplog, function, fault):
    driver.inject(function, fault)
    async with opened("auto") as reader:
        assert reader.video_decoders == ["pyav"]
        assert not gpu_processes()
        assert driver.bytes == 0
        assert await decoders_of_right_frames(reader, video) == "pyav"
    assert (logging.WARNING, "decoder nvdec is left out") in [
        (record.levelno, record.message.partition(":")[0]) for record in caplog.records
    ]


@pytest.mark.parametrize("fault", ["frame 0", "matrix"])
async def test_start_up_checks_frame_0_and_bt709(driver, monkeypatch, fault):
    def faulty(frame, track):
        if frame.is_cuda and fault == "matrix":
            track = plain_index([0], stored_height=track.stored_height, matrix=6).track
        rgb = host_rgb(frame, track)
        is_first = rgb[0, 0, 0] < 6
        return rgb * 0 if frame.is_cuda and fault == "frame 0" and is_first else rgb

    monkeypatch.setattr("telecine_media.reader.host_rgb", faulty)
    with pytest.raises(CannotStart, match="frames differ"):
        async with opened("dali"):
            pass


async def test_with_no_budget_it_is_left_out_and_says_why(driver, caplog):
    caplog.set_level(logging.INFO)
    async with opened("auto", budget=None) as reader:
        assert reader.video_decoders == ["pyav"]
    assert "no GPU memory for decoding" in caplog.text
    assert driver.calls("cuInit") == 0


async def test_damage_has_the_cpus_outcome_whichever_worker_is_free(
    driver, video, fast_gpu, tmp_path
):
    async def outcome(reader, path):
        try:
            return [frame.cpu().numpy().tobytes() for frame in (await read(reader, path, 7))[0]]
        except InvalidRequest as error:
            return str(error)

    driver.engines = 8
    async with opened("auto") as reader:
        cpu, refused = MediaReader(reader.pool, ["pyav"], True), 0
        for path in damaged_copies(remux(video, tmp_path / "clip.mp4"), nvdec_stand_in.DAMAGE):
            expected = await outcome(cpu, path)
            assert await outcome(reader, path) == expected
            refused += isinstance(expected, str)
        assert refused >= 2
        for codec in "vp9", "av1":  # NVDEC would say nothing of damage in these.
            assert reader.plan_decode(plain_index([0], codec=codec).track).decoders == ["pyav"]


async def test_auto_measures_nvdec_before_it_relies_on_it(driver, tmp_path):
    path = clip(tmp_path / "hevc.mp4", 150, **x265("open-gop=0"))
    async with opened("auto") as reader:
        driver.inject(DECODE, "hangs")
        assert await decoders_of_right_frames(reader, path) == "pyav"
        await until(lambda: driver.stalled == 1)
        driver.inject(DECODE, "works")


async def test_auto_shares_a_video_to_the_bit(driver, video, fast_gpu):
    async with opened("auto") as reader:
        assert await decoders_of_right_frames(reader, video, 80) == "nvdec+pyav"


async def test_decoders_stay_within_the_budget(driver, fast_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MIN_DEVICE_BUDGET", MIN_DEVICE_BUDGET._replace(worker=0))
    paths = [clip(tmp_path / f"{seed}.mp4", 45, seed=seed) for seed in range(8)]
    async with opened("auto", budget=card_with_room_for(80)) as reader:
        results = await asyncio.gather(*(decoders_of_right_frames(reader, p) for p in paths * 2))
        assert any("nvdec" in decoders for decoders in results)
        for path in paths:
            await read(reader, path)
        gpu = reader.pool.gpus["nvdec"]
        assert driver.peak_bytes <= gpu.decoder_bytes + gpu.engines * gpu.slot_bytes
        assert 2 <= driver.decoders <= 5
        large = clip(tmp_path / "large.mp4", 20, size=(640, 360))
        assert await decoders_of_right_frames(reader, large) == "pyav"


async def test_the_budgets_fit_the_videos_that_they_are_meant_for(driver):
    driver.engines = 7
    for budget, (width, height) in (
        (MIN_DEVICE_BUDGET, (1920, 1080)),
        (MAX_DEVICE_BUDGET, (3840, 2160)),
    ):
        async with opened("auto", budget=budget) as reader:
            track = plain_index([0], stored_width=width, stored_height=height).track
            assert reader.plan_decode(track).decoders == ["nvdec", "pyav"]


async def test_frames_beyond_the_budget_wait_in_pinned_memory(driver, video):
    frame_bytes = 200 * 152 * 3 // 2
    async with opened(budget=MAX_DEVICE_BUDGET._replace(frames=10 * frame_bytes)) as reader:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = await asyncio.gather(read(reader, video), read(reader, video))
        frames = [frame for frames, _ in results for frame in frames]
        assert 7 <= sum(frame.is_cuda for frame in frames) <= 10
        assert all(frame.is_cuda or frame.is_pinned() for frame in frames)
        assert torch.cuda.max_memory_allocated() - before <= 10 * frame_bytes
        assert await decoders_of_right_frames(reader, video) == "nvdec"
        del results, frames
        gc.collect()
        index = await reader.index(video)
        async with aclosing(aiter(reader.frames(video, index, [0]))) as again:
            assert (await anext(again)).is_cuda


@pytest.mark.parametrize("decoder", ["dali", "decord"])
async def test_dali_and_decord_take_hd_colours(driver, video, tmp_path, decoder):
    sideways = remux(video, tmp_path / "sideways.mp4", rotation=90)
    async with opened(decoder) as reader:
        assert len(gpu_processes()) == 1
        for full_range in False, True:
            path = colour_bars(tmp_path / f"{full_range}.mp4", "bt709", full_range, "libx264")
            (frame,), ran = await read(reader, path, 1)
            rgb = host_rgb(frame, (await reader.index(path)).track)
            assert ran == decoder
            assert np.abs(rgb[80, 16::32].astype(int) - BARS).max() <= 5
        for path in sideways, remux(video, tmp_path / "clip.ts"):
            track, cpu = (await reader.index(path)).track, MediaReader(reader.pool, ["pyav"], True)
            (ours, ran), (theirs, _) = await read(reader, path), await read(cpu, path)
            assert ran == decoder
            assert np.array_equal(*([host_rgb(f, track) for f in each] for each in (ours, theirs)))


async def test_dali_reuses_its_decoders_or_is_restarted(driver, video, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MIN_DEVICE_BUDGET", MIN_DEVICE_BUDGET._replace(worker=0))
    unaligned = clip(tmp_path / "vp9.webm", 90, size=(200, 152), **VP9)
    async with opened("dali", budget=card_with_room_for(160)) as reader:
        (process,), made = gpu_processes(), driver.calls("cuvidCreateDecoder")
        await read(reader, video)  # Ten runs, of a size that is not its coded size.
        assert driver.calls("cuvidCreateDecoder") - made <= 2
        assert gpu_processes() == [process]
        frames, decoder = await read(reader, unaligned)
        assert (len(frames), decoder) == (20, "dali")
        assert not process.is_running()
