"""The built wheel, installed bare and away from the checkout."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.media import clip
from tests.support.servers import assert_refused

ROOT = Path(__file__).parents[3]


def test_the_bare_wheel_is_a_client_without_torch(tiny_server, tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "env/bin/python"
    run(uv, "build", "--no-build-isolation", "-p", sys.executable, "-o", ".", ROOT, check=True)
    run(uv, "venv", "-p", sys.executable, "env", check=True)
    wheel, lock = next(tmp_path.glob("*.whl")), ROOT / "requirements" / "cpu.txt"
    run(uv, "pip", "install", "-p", python, "-c", lock, wheel, check=True)

    assert "No module named 'torch'" in run(python, "-c", "import torch").stderr
    command, video = python.with_name("telecine"), clip(tmp_path / "clip.mp4")
    options = "--server", tiny_server.address, "--frames", "2", "--max-tokens", "1", "--json"
    assert json.loads(run(command, "ask", video, "?", *options).stdout)["frame_indices"] == [0, 59]
    (tmp_path / "q.csv").write_text("video,question,A,B,answer\nclip.mp4,Which?,x,y,A\n")
    options = "--server", tiny_server.address, "--frames", "2", "--choices", "--out", "run"
    run(command, "eval", "video-mme", "q.csv", *options, check=True)
    assert "data:image/jpeg" in (tmp_path / "run" / "report.html").read_text()
    for arguments in ["serve", "model"], ["frames", video, "--frames", "2"], ["demo"]:
        assert_refused(run(command, *arguments), "server extra")
