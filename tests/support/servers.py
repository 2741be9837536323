"""Runs real servers and the `telecine` command as child processes."""

import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from telecine.demo.local_server import local_server
from tests.support.metrics import MetricsPage

if TYPE_CHECKING:
    from telecine import Client


@dataclass
class Server:
    """A running server, with a client, its media root and its cache folder."""

    address: str
    metrics_url: str
    process: subprocess.Popen
    client: "Client"
    root: Path
    cache: Path

    def metrics(self):
        with urllib.request.urlopen(self.metrics_url) as page:
            return MetricsPage(page.read().decode())

    def metric(self, name, **labels):
        """The metric's total now. An unknown name, label or value raises `UnknownMetric`."""
        return self.metrics().total(name, **labels)

    def watch(self):
        """Returns a function like `metric` that gives the growth since now."""
        before = self.metrics()
        return lambda name, **labels: self.metrics().growth_since(before, name, **labels)


@contextmanager
def serving(model, engine, folder, *options, env=None):
    """Runs `telecine serve` with its media root and cache in `folder`, and yields a `Server`."""
    from telecine import Client  # Here, so that the GPU tests run on a host without gRPC.

    # Several servers are up at once, and 1 GiB of KV cache is enough for any model in the tests.
    env = {"VLLM_CPU_KVCACHE_SPACE": "1"} | dict(env or os.environ)
    if engine == "transformers":
        # Only vLLM's servers interpret the kernels, so that the CPU's own pixel path is tested too.
        env["TRITON_INTERPRET"] = "0"
    root, cache = folder / "root", folder / "cache"
    root.mkdir(exist_ok=True)
    options = "--engine", engine, "--media-root", root, "--cache-dir", cache, *options
    options = "--speech-model", "openai/whisper-tiny", *options
    with (
        local_server(str(model), *map(str, options), env=env) as server,
        Client(server.address) as client,
    ):
        yield Server(*server, client, root, cache)
        server.process.kill()  # vLLM takes seconds to stop in good order, which has its own test.


def telecine(*arguments, **options):
    """Runs the command in its own process. Where that is not the point, use the `cli` fixture."""
    command = [sys.executable, "-m", "telecine", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def assert_refused(run, cause):
    """A user's mistake gets one line that names the cause, and a non-zero status."""
    assert run.returncode != 0
    assert run.stdout == ""
    assert len(run.stderr.splitlines()) == 1, run.stderr
    assert cause in run.stderr


def eventually(condition, seconds=60):
    """Waits until `condition()` is true, and fails if that takes too long."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
