"""What an operator sees: health, reflection, metrics, ports, starting and stopping."""

import ipaddress
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from telecine import Message, Query, RequestError, Video
from tests.support.media import clip
from tests.support.servers import eventually, serving, telecine

SERVICE = "telecine.v1.InferenceService"


def test_health_and_reflection(tiny_server):
    with grpc.insecure_channel(tiny_server.address) as channel:
        for service in "", SERVICE:
            request = health_pb2.HealthCheckRequest(service=service)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
            assert status == health_pb2.HealthCheckResponse.SERVING
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in reflected.get_services()
        assert len(reflected.FindFileContainingSymbol(SERVICE).service[0].method) == 9


def test_the_documented_metrics_are_the_served_ones(vllm_server, tmp_path):
    vllm_server.client.ask(Video(clip(tmp_path / "clip.mp4", seed=41), 1), "?", max_tokens=2)
    served = {re.sub("_(bucket|count|sum)$", "", s.name) for s in vllm_server.metrics().samples}
    page = (Path(__file__).parents[3] / "docs" / "metrics.md").read_text()
    documented = set(re.findall(r"`((?:telecine_|vllm:)\w+)", page))
    assert {name for name in served if name.startswith("telecine_")} <= documented <= served


def test_every_process_listens_on_loopback(vllm_server):
    server = psutil.Process(vllm_server.process.pid)
    processes = [server, *server.children(recursive=True)]
    ports = [c for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(ports) >= 2
    for port in ports:
        address = ipaddress.ip_address(port.laddr.ip.removeprefix("::ffff:"))
        assert address.is_loopback, port


def test_no_usage_is_reported_whatever_the_environment_says():
    script = (
        "import torch\n"
        "from telecine_server.engine.vllm.environment import prepare_environment\n"
        "prepare_environment(torch.device('cpu'))\n"
        "from vllm.usage.usage_lib import is_usage_stats_enabled\n"
        "print(is_usage_stats_enabled())"
    )
    env = os.environ | {"VLLM_NO_USAGE_STATS": "0", "DO_NOT_TRACK": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env).strip() == b"False"


@pytest.mark.stops_server
def test_losing_the_engine_fails_requests_and_ends_the_server(hybrid_server):
    children = psutil.Process(hybrid_server.process.pid).children(recursive=True)
    query = Query([Message("Hello")], max_tokens=8000, thinking=False)
    stream = hybrid_server.client.stream(query)
    next(stream)
    with grpc.insecure_channel(hybrid_server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        next(child for child in children if "EngineCor" in child.name()).kill()
        with pytest.raises(RequestError) as raised:
            list(stream)
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert raised.value.code == "UNAVAILABLE"
    assert hybrid_server.process.wait(60) == 1
    assert_all_end(children)


@pytest.mark.full
def test_a_killed_server_leaves_no_process(tiny_model, tmp_path):
    with serving(tiny_model, "vllm", tmp_path) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        next(child for child in children if "pyav" in child.cmdline()).suspend()  # As if hung.
        server.process.kill()
        assert_all_end(children)


@pytest.mark.stops_server
def test_sigterm_lets_answers_finish_and_leaves_nothing(cramped_server, tmp_path):
    server = psutil.Process(cramped_server.process.pid)
    children = server.children(recursive=True)
    message = Message([Video(clip(tmp_path / "clip.mp4"), 2), "aaaa"])
    stream = cramped_server.client.stream(Query([message], max_tokens=30))
    next(stream)
    shared_memory = shared_memory_files([server, *children])
    server.terminate()
    assert list(stream)[-1].receipt.generated_tokens == 30
    assert cramped_server.process.wait(60) == 0
    assert_all_end(children)
    assert [path for path in shared_memory if path.exists()] == []


def shared_memory_files(processes):
    """The files in /dev/shm that these processes map or hold open. Other tests have theirs too."""
    inodes, opened = set(), set()
    for process in processes:
        # By inode, because a semaphore is mapped under a temporary name.
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        inodes |= {int(line.split()[4]) for line in maps if "/dev/shm/" in line}
        opened |= {file.path for file in process.open_files()}
    with os.scandir("/dev/shm") as files:
        return [Path(file) for file in files if file.inode() in inodes or file.path in opened]


def assert_all_end(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    eventually(lambda: all(map(ended, processes)), seconds=20)


def test_what_keeps_it_from_starting_is_named(tiny_server, tiny_model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    free = "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--cache-dir", tmp_path / "cache"
    for arguments, cause in [
        ([tiny_model, "--listen", tiny_server.address], "in use"),
        ([tiny_model, "--metrics", tiny_server.metrics_url.split("/")[2]], "in use"),
        ([tiny_model, "--listen", "50051"], "HOST:PORT"),
        ([tiny_model, "--max-model-len", 9000], "over the model's 8192"),
        ([tmp_path], "is a bert model"),
        ([tmp_path / "absent"], "is not a folder"),
    ]:
        run = telecine("serve", *free, *arguments)
        assert run.returncode == 1
        assert cause in run.stderr.splitlines()[-1]
        assert "Traceback" not in run.stderr
