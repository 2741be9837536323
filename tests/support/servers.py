"""Real servers, shared among the tests because each is slow to start."""

import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pytest
from prometheus_client.parser import text_string_to_metric_families

from telecine.demo.local_server import local_server
from tests.support.tiny_model import REAL_MODEL, write_tiny_model

if TYPE_CHECKING:
    from telecine import Client

# The real model's tokens take 74 kB a frame, or twice that in float32. With these budgets a few
# three-frame videos push an older one down a tier.
SMALL_TIERS = "--device-cache-gb", "0.0005", "--host-cache-gb", "0.0014"


@dataclass
class Server:
    address: str
    metrics_url: str
    process: subprocess.Popen
    client: "Client"
    root: Path
    cache: Path

    def samples(self):
        with urllib.request.urlopen(self.metrics_url) as page:
            families = text_string_to_metric_families(page.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return _total(self.samples(), name, labels)

    def watch(self):
        """Returns a function like `metric` that gives the growth since now."""
        before = self.samples()
        return lambda name, **labels: self.metric(name, **labels) - _total(before, name, labels)


def _total(samples, name, labels):
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def serving(model, engine, folder, *options, env=None):
    """Only the vLLM engine runs the kernels on a CPU, so the CPU's own pixel path is tested too."""
    from telecine import Client  # Here, so that the GPU tests run on a host without gRPC.

    if engine == "transformers":
        env = (env or os.environ) | {"TRITON_INTERPRET": "0"}
    if model != REAL_MODEL:  # Several servers are up at once, and a tiny model needs little.
        env = {"VLLM_CPU_KVCACHE_SPACE": "1"} | dict(env or os.environ)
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
    command = [sys.executable, "-m", "telecine", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def assert_refused(run, cause):
    """A user's mistake gets one line that names the cause, and a non-zero status."""
    assert run.returncode != 0
    assert run.stdout == ""
    assert len(run.stderr.splitlines()) == 1, run.stderr
    assert cause in run.stderr


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Its frames are 56 pixels a side, so nearly all of a request's time is the server's."""
    from tests.support.tiny_families import write_family

    return write_family("internvl", tmp_path_factory.mktemp("small-model"))


@pytest.fixture(scope="session")
def vllm_server(tmp_path_factory):
    with serving(REAL_MODEL, "vllm", tmp_path_factory.mktemp("vllm"), *SMALL_TIERS) as server:
        yield server


@pytest.fixture(scope="session")
def transformers_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    with serving(REAL_MODEL, "transformers", folder, *SMALL_TIERS) as server:
        yield server


@pytest.fixture(scope="session", params=["vllm", "transformers"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture(scope="session")
def tiny_server(tiny_model, tmp_path_factory):
    """For tests of everything around the model."""
    with serving(tiny_model, "transformers", tmp_path_factory.mktemp("tiny")) as server:
        yield server
