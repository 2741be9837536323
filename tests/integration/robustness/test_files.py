"""Bad files, very large ones and failing decoders, through a server."""

import os
import signal
import wave
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from benchmarks.corruption import trials
from telecine import Image, RequestError, ServerPath, Video
from tests.support.media import ball, clip
from tests.support.servers import eventually


def ask(server, source, frames=4):
    return server.client.ask(Video(source, frames), "?", max_tokens=1)


def write_sound(path):
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))


def write_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("clip.mp4", "x")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.touch(), "the file is empty"),
        (write_sound, "sound only"),
        (write_archive, "a ZIP archive"),
        (lambda path: path.write_text("\n<!DOCTYPE html><title>404</title>"), "a web page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: ball("red").save(path, "PNG"), "a still image"),
        (lambda path: path.write_text("#EXTM3U\n#EXTINF:1,\nprivate.ts\n"), "a playlist"),
        (lambda path: path.write_text("ffconcat version 1.0\nfile private.ts\n"), "a playlist"),
        (
            lambda path: clip(path.with_suffix(".avi"), 4, codec="snow", options={}).rename(path),
            "snow",
        ),
    ],
)
def test_a_mislabelled_file_is_named_for_what_it_is(small_server, write, cause):
    clip(small_server.root / "private.ts", 4)
    (path := small_server.root / "clip.mp4").unlink(missing_ok=True)
    write(path)
    with pytest.raises(RequestError, match=cause) as raised:
        ask(small_server, ServerPath(path.name))
    assert raised.value.code == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("clip.mp4", {"container_options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("clip.mkv", {}),
        ("clip.webm", {"codec": "libvpx-vp9", "options": {}}),
        ("clip.flv", {}),
        ("clip.ts", {}),
        ("clip.m2ts", {}),
        ("clip.avi", {"codec": "mpeg4", "options": {}}),
    ],
)
def test_a_download_cut_short_is_refused_in_any_container(small_server, tmp_path, name, encoding):
    path = clip(tmp_path / name, 40, **encoding)
    assert ask(small_server, path).receipt.media[0].plan.frame_count == 40
    os.truncate(path, path.stat().st_size * 2 // 3 | 1)
    with pytest.raises(RequestError, match="truncated"):
        ask(small_server, path)


def test_each_limit_is_refused_before_any_decoding(small_server, tmp_path):
    ball("red", size=(8193, 8193)).convert("1").save(tmp_path / "huge.png")
    growth = small_server.watch()
    for parts, cause in [
        ([Image(tmp_path / "huge.png")], "more than 67108864 pixels"),
        ([Video(clip(tmp_path / "wide.mp4", 1, size=(8200, 16)))], "over 8192"),
        ([Video(clip(tmp_path / "clip.mp4"), 4097)], "from 1 to 4096"),
        (["word " * 800_000], "too long: it has over"),
    ]:
        with pytest.raises(RequestError, match=cause) as raised:
            small_server.client.ask(*parts)
        assert raised.value.code in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
    assert growth("telecine_decodes_total") == 0


def test_8k_frames_and_4096_frames_are_within_the_limits(small_server, tmp_path):
    quick = {"options": {"preset": "ultrafast"}}
    large = Video(clip(tmp_path / "8k.mp4", 1, size=(7680, 4320), **quick))
    assert small_server.client.ask(large, "?", max_tokens=1).receipt.media[0].plan.width == 7680
    long = Video(clip(tmp_path / "long.mp4", 4096, size=(32, 32), **quick), 4096)
    assert len(small_server.client.plan(long).frame_indices) == 4096


def test_corruptions_cause_no_hang_crash_or_made_up_frame(small_server, tmp_path):
    outcomes = {what: outcome for what, outcome, _ in trials(small_server.address, tmp_path, 54)}
    assert {what: how for what, how in outcomes.items() if how.startswith("fault")} == {}
    assert list(outcomes.values()).count("refused") > len(outcomes) / 2


@pytest.mark.parametrize("fault", ["hung", "crashed"])
def test_a_decoder_lost_while_idle_costs_no_request(small_server, tmp_path, fault):
    path = clip(tmp_path / "clip.mp4", seed=len(fault) + 80)
    ask(small_server, clip(tmp_path / "first.mp4", 120, seed=len(fault)), 32)
    workers = psutil.Process(small_server.process.pid).children()
    for worker in workers:
        worker.suspend()
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(ask, small_server, path)
        if fault == "crashed":
            eventually(lambda: small_server.metric("telecine_requests_in_flight") == 1)
        else:
            eventually(lambda: not all(worker.is_running() for worker in workers))
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(signal.SIGKILL if fault == "crashed" else signal.SIGCONT)
        assert asking.result().receipt.media[0].visual_cache == "miss"
