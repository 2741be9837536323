"""Replicas on a Ray that telecine starts itself."""

import ipaddress
import json
import os
from urllib.request import urlopen

import grpc
import psutil
import pytest

from telecine import Client, Message, Query, Video
from telecine_proto import pb, rpc
from tests.support.metrics import MetricsPage
from tests.support.servers import eventually, serving, telecine
from tests.support.tiny_families import write_family


@pytest.fixture(scope="module")
def supervisor(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("supervisor")
    with serving(tiny_model, "transformers", folder, "--replicas", 2) as server:
        started = psutil.Process(server.process.pid).children(recursive=True)
        yield server
    eventually(lambda: not any(map(is_running, started)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def process_tree(server):
    return [front := psutil.Process(server.process.pid), *front.children(recursive=True)]


def replicas(server):
    return [
        each
        for each in process_tree(server)
        if "telecine_server.replicas.replica" in each.cmdline()
    ]


def metrics_pages(server):
    """The replicas' pages, found as Prometheus finds them."""
    pages = []
    with urlopen(server.metrics_url.replace("/metrics", "/targets")) as targets:
        for each in json.load(targets):
            with urlopen(f"{each['labels']['__scheme__']}://{each['targets'][0]}/metrics") as page:
                pages.append(MetricsPage(page.read().decode()))
    return pages


def test_the_answers_are_one_servers_and_each_video_is_decoded_once(supervisor, workload, cli, run):
    workload.check_a_cold_run(cli, run, supervisor.address, lambda: metrics_pages(supervisor))


def test_ray_is_reachable_from_this_host_only_and_reports_nothing(supervisor):
    sockets = [each for process in process_tree(supervisor) for each in process.net_connections()]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 6
    for each in sockets:
        assert ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")).is_loopback
    (raylet,) = (process for process in process_tree(supervisor) if process.name() == "raylet")
    assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert raylet.environ()["RAY_AUTH_MODE"] == "token"
    programs = (word for process in process_tree(supervisor) for word in process.cmdline()[:3])
    assert not any(word.endswith("dashboard.py") for word in programs)


def test_replicas_divide_the_cores(supervisor):
    first, second = (set(replica.cpu_affinity()) for replica in replicas(supervisor))
    assert first | second == os.sched_getaffinity(0)
    assert not first & second or len(first | second) == 1


def test_a_videos_questions_go_to_one_replica_from_any_client(supervisor, workload):
    queries = [Query([Message([Video(each, 2), "?"])], max_tokens=1) for each in workload.videos]
    assert all(result.answer for result in supervisor.client.evaluate(queries))
    with Client(supervisor.address.replace("127.0.0.1", "localhost")) as other:
        for query in queries:
            assert other.generate(query).receipt.media[0].visual_cache == "device"


def test_the_listing_address_says_where_other_calls_go(supervisor):
    with grpc.insecure_channel(supervisor.address) as channel:
        stub = rpc.InferenceServiceStub(channel)
        assert len(stub.GetServerInfo(pb.GetServerInfoRequest()).replicas) == 2
        with pytest.raises(grpc.RpcError, match="only lists replicas"):
            list(stub.Generate(pb.GenerateRequest()))


def test_killing_a_replica_in_mid_run_loses_nothing(supervisor, workload, cli, run):
    growth, victim = supervisor.watch(), replicas(supervisor)[0]
    workload.check_a_run_that_loses_a_replica(cli, run, supervisor.address, victim.kill)
    eventually(lambda: growth("telecine_replica_restarts_total") == 1)
    eventually(lambda: supervisor.metric("telecine_replicas_ready") == 2, 180)
    assert len(replicas(supervisor)) == len(metrics_pages(supervisor)) == 2


@pytest.mark.full
def test_a_client_outlasts_every_replica(supervisor):
    with Client(supervisor.address, reconnect_seconds=120) as client:
        before = client.ask("Hello", max_tokens=4).text
        for replica in replicas(supervisor):
            replica.kill()
        assert client.ask("Hello", max_tokens=4).text == before
    eventually(lambda: supervisor.metric("telecine_replicas_ready") == 2)
    assert supervisor.client.ask("Hello", max_tokens=4).text == before


@pytest.mark.full
def test_a_model_that_cannot_start_is_named(tmp_path):
    ports = "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"
    run = telecine("serve", tmp_path, "--replicas=2", f"--cache-dir={tmp_path}/cache", *ports)
    assert (run.returncode, run.stdout) == (1, "")
    assert "cannot start" in run.stderr.splitlines()[-1]
    assert "config.json" in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


@pytest.mark.full
def test_tensor_parallel_gives_the_same_answers(workload, tmp_path):
    model = write_family("qwen3_vl", tmp_path / "model")
    query = Query([Message([Video(workload.videos[0], 4), "What?"])], max_tokens=4, logprobs=0)
    env, answers = os.environ | {"TRITON_INTERPRET": "0"}, []
    sharded = "--tensor-parallel", 2, "--vllm-option", "distributed_executor_backend=mp"
    for engine, *options in ["transformers"], ["vllm", *sharded]:
        with serving(model, engine, tmp_path, "--dtype=float32", *options, env=env) as server:
            answers.append(server.client.generate(query).logprobs)
            workers = sum("Worker" in process.name() for process in process_tree(server))
    assert workers == 2
    for one, two in zip(*answers, strict=True):
        assert (two.token_id, two.logprob) == (one.token_id, pytest.approx(one.logprob, abs=0.002))
