import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.support.media import ball, ball_clip, clip, decode_from_start
from tests.support.servers import assert_refused, telecine


def test_ask_prints_an_answer_or_its_receipt(cli, vllm_server, tmp_path):
    path = ball_clip(tmp_path / "ball.mp4", "green")
    ask = "ask", path, "What color is the circle?", "--server", vllm_server.address, "--frames", 2
    first = json.loads(cli(*ask, "--choices", "Red, Green,Blue", "--json").stdout)
    assert first["text"] == "Green"
    assert list(first["choice_probabilities"]) == ["Red", "Green", "Blue"]
    assert sum(first["choice_probabilities"].values()) == pytest.approx(1)
    assert (first["frame_indices"], first["visual_cache"]) == ([0, 29], "miss")
    second = json.loads(cli(*ask, "--max-tokens", 12, "--json").stdout)
    assert 128 < second["cached_prompt_tokens"] < second["prompt_tokens"]
    assert second["visual_cache"] == "device"
    assert "green" in second["text"].lower()
    assert cli(*ask, "--max-tokens", 12).stdout == second["text"] + "\n"


def test_ask_takes_images_and_paths_on_the_server(cli, tiny_server):
    ball("red").save(tiny_server.root / "ball.PNG")
    options = "--server", tiny_server.address, "--on-server", "--max-tokens", 1, "--json"
    answer = json.loads(cli("ask", "ball.PNG", "What?", *options).stdout)
    assert (answer["frame_indices"], answer["decoder"]) == ([], "pillow")


def test_mistakes_get_one_line(cli, tiny_server, tmp_path):
    video, server = clip(tmp_path / "clip.mp4"), ("--server", tiny_server.address)
    (tmp_path / "text.mp4").write_text("text")
    # In processes of their own, where gRPC or FFmpeg could add lines to standard error.
    assert_refused(telecine("frames", tmp_path / "text.mp4", "--frames", 2), "not a readable video")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        assert_refused(telecine("ask", video, "?", "--server", nobody), f"{nobody} is unavailable")
    for arguments, cause in [
        (["ask", tmp_path / "absent.mp4", "?", *server], "no such file"),
        (["ask", tmp_path, "?", *server], "Is a directory"),
        (["ask", tmp_path / "text.mp4", "?", *server], "not a readable video"),
        (["ask", video, "?", "--choices", "A,A", *server], "same token"),
        (["ask", video, "?", "--frames", 0], "--frames"),
        (["ask", video], "Missing argument"),
        (["frames", video, "--frames", 2, "--decoder", "vlc"], "unknown decoder 'vlc'"),
        (["frames", video, "--frames", 2, "--out", video], "File exists"),
        (["frames", video], "give --frames, --fps or --times"),
        (["frames", video, "--times", "1;2"], "--times takes seconds"),
        (["frames", video, "--frames", 2, "--decoder", "dali"], "dali does not decode h264"),
        (["score", "video-mme", tmp_path / "absent.json"], "No such file"),
    ]:
        assert_refused(cli(*arguments, ok=False), cause)


def test_frames_writes_the_exact_frames(cli, tmp_path):
    video, out = clip(tmp_path / "a: clip.mp4"), tmp_path / "out"
    options = "--frames", 4, "--decoder", "pyav", "--out", out, "--json"
    shown = json.loads(cli("frames", video, *options).stdout)
    assert (shown["frame_count"], shown["decoder"]) == (60, "pyav")
    assert (shown["frame_indices"], shown["timestamps"]) == ([0, 19, 39, 59], [0, 1.9, 3.9, 5.9])
    assert shown["seconds"] > 0
    for index, (expected, _) in decode_from_start(video, shown["frame_indices"])[1].items():
        assert np.array_equal(Image.open(out / f"{index}.png"), expected)


@pytest.mark.parametrize(
    ("options", "indices", "size"),
    [
        ("--fps 1 --start 2 --end 5", [20, 30, 40], (192, 160)),
        ("--frames 3 --rule video-mme --max-pixels 7680", [10, 29, 49], (96, 80)),
        ("--times 1.3,4 --keyframes --square-pixels", [15, 45], (192, 160)),
    ],
)
def test_ask_and_frames_sample_alike(cli, tiny_server, tmp_path, options, indices, size):
    video, options = clip(tmp_path / "clip.mp4"), [*options.split(), "--json"]
    asked = cli("ask", video, "?", "--server", tiny_server.address, "--max-tokens", 1, *options)
    for run in asked, cli("frames", video, "--out", tmp_path, *options):
        shown = json.loads(run.stdout)
        assert (shown["frame_indices"], (shown["width"], shown["height"])) == (indices, size)
    assert Image.open(tmp_path / f"{indices[0]}.png").size == size


def test_doctor():
    found = json.loads(telecine("doctor", "--json").stdout)
    assert all(found[name]["ok"] for name in ("pyav", "dali", "decord", "pixels", "engine"))
    assert found["gpu"]["ok"] == torch.cuda.is_available()
    assert found["nvdec"]["ok"] or "libnvcuvid" in found["nvdec"]["detail"]


def test_threads_can_share_a_client(tiny_server):
    def ask(number):
        return tiny_server.client.ask(f"Question {number}", max_tokens=4).text

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(8))) == [ask(number) for number in range(8)]


def test_demo(tmp_path):
    as_users_run_it = os.environ | {"TRITON_INTERPRET": "0"}
    run = telecine("demo", "--out", tmp_path, env=as_users_run_it)
    assert run.returncode == 0, run.stderr
    assert "not Video-MME" in run.stdout
    assert re.search(r"on vllm.*Questions/s", run.stdout, re.DOTALL)
    accuracy = json.loads((tmp_path / "run" / "summary.json").read_text())["accuracy"]
    without, with_ = (each["strict"]["by_task_type"] for each in accuracy.values())
    assert without["OCR Problems"]["correct"] >= 3
    assert with_["Information Synopsis"]["correct"] > without["Information Synopsis"]["correct"]
    assert "not ConTextual" in run.stdout
    assert "$7" in (tmp_path / "contextual-run" / "responses.json").read_text()


def test_a_terminated_demo_takes_its_server_with_it():
    command = sys.executable, "-m", "telecine", "demo"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as demo:
        assert any("loading" in line for line in demo.stderr)
        (server,) = psutil.Process(demo.pid).children()
        demo.terminate()
        demo.wait(60)
    assert not server.is_running()
