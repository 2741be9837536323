"""Replicas on a Ray that telecine starts itself."""

import ipaddress
import os

import grpc
import psutil
import pytest

from telecine import Client, Message, Query, Video
from telecine_proto import pb, rpc
from tests.support.servers import eventually, serving, telecine
from tests.support.tiny_families import write_family


@pytest.fixture(scope="module")
def fleet(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with serving(small_model, "transformers", folder, "--replicas", 2) as server:
        started = psutil.Process(server.process.pid).children(recursive=True)
        yield server
    eventually(lambda: not any(map(is_running, started)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(server):
    return [front := psutil.Process(server.process.pid), *front.children(recursive=True)]


def replicas(server):
    return [each for each in family(server) if "telecine_server.replicas.replica" in each.cmdline()]


def test_ray_is_reachable_from_this_host_only_and_reports_nothing(fleet):
    sockets = [each for process in family(fleet) for each in process.net_connections()]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 6
    for each in sockets:
        assert ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")).is_loopback
    (raylet,) = (process for process in family(fleet) if process.name() == "raylet")
    assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert raylet.environ()["RAY_AUTH_MODE"] == "token"
    programs = (word for process in family(fleet) for word in process.cmdline()[:3])
    assert not any(word.endswith("dashboard.py") for word in programs)


def test_replicas_divide_the_cores(fleet):
    first, second = (set(replica.cpu_affinity()) for replica in replicas(fleet))
    assert first | second == os.sched_getaffinity(0)
    assert not first & second or len(first | second) == 1


def test_a_videos_questions_go_to_one_replica_from_any_client(fleet, exam):
    queries = [Query([Message([Video(each, 2), "?"])], max_tokens=1) for each in exam.videos]
    assert all(result.answer for result in fleet.client.evaluate(queries))
    with Client(fleet.address.replace("127.0.0.1", "localhost")) as other:
        for query in queries:
            assert other.generate(query).receipt.media[0].visual_cache == "device"


def test_the_listing_address_says_where_other_calls_go(fleet):
    with grpc.insecure_channel(fleet.address) as channel:
        stub = rpc.InferenceServiceStub(channel)
        assert len(stub.GetServerInfo(pb.GetServerInfoRequest()).replicas) == 2
        with pytest.raises(grpc.RpcError, match="only lists replicas"):
            list(stub.Generate(pb.GenerateRequest()))


@pytest.mark.full
def test_a_client_outlasts_every_replica(fleet):
    with Client(fleet.address, reconnect_seconds=120) as client:
        before = client.ask("Hello", max_tokens=4).text
        for replica in replicas(fleet):
            replica.kill()
        assert client.ask("Hello", max_tokens=4).text == before
    eventually(lambda: fleet.metric("telecine_replicas_ready") == 2)
    assert fleet.client.ask("Hello", max_tokens=4).text == before


@pytest.mark.full
def test_a_model_that_cannot_start_is_named(tmp_path):
    ports = "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"
    run = telecine("serve", tmp_path, "--replicas=2", f"--cache-dir={tmp_path}/cache", *ports)
    assert (run.returncode, run.stdout) == (1, "")
    assert "cannot start" in run.stderr.splitlines()[-1]
    assert "config.json" in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


@pytest.mark.full
def test_tensor_parallel_gives_the_same_answers(exam, tmp_path):
    model = write_family("qwen3_vl", tmp_path / "model")
    query = Query([Message([Video(exam.videos[0], 4), "What?"])], max_tokens=4, logprobs=0)
    env, answers = os.environ | {"TRITON_INTERPRET": "0"}, []
    sharded = "--tensor-parallel", 2, "--vllm-option", "distributed_executor_backend=mp"
    for engine, *options in ["transformers"], ["vllm", *sharded]:
        with serving(model, engine, tmp_path, "--dtype=float32", *options, env=env) as server:
            answers.append(server.client.generate(query).logprobs)
            workers = sum("Worker" in process.name() for process in family(server))
    assert workers == 2
    for one, two in zip(*answers, strict=True):
        assert (two.token_id, two.logprob) == (one.token_id, pytest.approx(one.logprob, abs=0.002))
