"""The endpoint client against vLLM's own OpenAI-compatible server."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from telecine.demo import signs
from tests.support.evals import figures, load
from tests.support.servers import eventually
from tests.support.tiny_model import REAL_MODEL

pytestmark = pytest.mark.full


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", REAL_MODEL),
        *("--host", "127.0.0.1", "--port", str(port), "--api-key", "made-up"),
        *("--dtype", "float32", "--max-model-len", "2048", "--enforce-eager"),
        *("--skip-mm-profiling", "--mm-processor-kwargs", '{"do_image_splitting": false}'),
        *("--kv-cache-memory-bytes", str(2**29)),
    ]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env=env, process_group=0) as server:
        try:
            eventually(is_up, 600)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def test_both_benchmarks(cli, url, made, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "made-up")
    server = "--server", url, "--key-env", "KEY"
    options = "--frames", 1, "--task-type", "OCR Problems", "--choices"
    cli("eval", "video-mme", made, "--out", tmp_path / "clips", *server, *options)
    assert figures(tmp_path / "clips")["without_subtitles", "strict accuracy", ""] >= 0.75
    signs.write_dataset(tmp_path / "signs")
    cli("eval", "contextual", tmp_path / "signs", "--out", tmp_path / "run", *server)
    assert "$7" in load(tmp_path / "run", "responses.json")[REAL_MODEL]["images/demo-1.png"]
