"""Replicas on a real Ray cluster of two hosts."""

import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
from types import SimpleNamespace
from urllib.error import HTTPError

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from telecine import Client, Credentials, RequestError
from telecine.demo.local_server import local_server
from tests.support.access import TOKEN, certificate, scrape
from tests.support.evals import load, part_way, records, results
from tests.support.servers import eventually
from tests.support.two_hosts import ray_cluster, two_hosts

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

ENV = os.environ | {
    "TRITON_INTERPRET": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "only-this-cluster-knows-it",
}


@pytest.fixture(scope="module")
def cluster():
    with two_hosts() as hosts, ray_cluster(hosts, ENV) as address:
        yield SimpleNamespace(
            hosts=hosts, options=["--engine=transformers", f"--ray-address={address}"]
        )


@pytest.fixture(scope="module")
def fleet(cluster, small_model, tmp_path_factory):
    folder, head = tmp_path_factory.mktemp("fleet"), cluster.hosts[0]
    authority = certificate(folder, "authority")
    cert, key = certificate(folder, "server", authority, head.address)
    options = [
        *(*cluster.options, "--replicas=2", "--replica-port=7000", f"--cache-dir={folder}/cache"),
        *(f"--listen={head.address}:0", f"--metrics={head.address}:0"),
        *(f"--tls-cert={cert}", f"--tls-key={key}"),
    ]
    context = ssl.create_default_context(cafile=authority[0])
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = False
    env = ENV | {"TELECINE_TOKEN": TOKEN}
    with (
        local_server(str(small_model), *options, env=env, under=head.enter) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TELECINE_TOKEN", TOKEN)
        patch.setenv("TELECINE_TLS_CA", str(authority[0]))
        yield SimpleNamespace(**server._asdict(), tls=context, hosts=cluster.hosts)


def pages(fleet):
    """As Prometheus finds them."""
    found = json.loads(scrape(fleet.metrics_url.replace("/metrics", "/targets"), TOKEN, fleet.tls))
    return [f"{each['labels']['__scheme__']}://{each['targets'][0]}/metrics" for each in found]


def metric(fleet, page, name):
    families = text_string_to_metric_families(scrape(page, TOKEN, fleet.tls))
    return sum(s.value for family in families for s in family.samples if s.name == name)


def replicas_on(host):
    processes = [psutil.Process(pid) for pid in host.pids() if psutil.pid_exists(pid)]
    return [each for each in processes if "telecine_server.replicas.replica" in each.cmdline()]


def wait_until_whole(fleet, restarts):
    def is_whole():
        counted = metric(fleet, fleet.metrics_url, "telecine_replica_restarts_total")
        return counted == restarts and len(pages(fleet)) == 2

    eventually(is_whole, 180)


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--replicas=2"], "needs a token"),
        (["--replicas=3", "--tensor-parallel=2"], "room for 2 of the 3 replicas"),
    ],
)
def test_what_the_cluster_cannot_do_is_refused(cluster, small_model, options, cause):
    command = [*cluster.hosts[0].enter, sys.executable, "-m", "telecine", "serve", small_model]
    run = subprocess.run(
        [*command, *cluster.options, *options], env=ENV, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (1, "")
    assert cause in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


def test_the_answers_are_one_servers_and_each_video_is_decoded_once(fleet, exam, cli, run):
    shown = cli(*exam.command(run, fleet.address))
    assert results(run) == exam.answers[3]
    assert len({(record["group"], record["replica"]) for record in records(run)}) == 12

    shares = load(run)["throughput"]["replicas"]
    assert list(shares) == ["replica 0", "replica 1"]
    decodes = [metric(fleet, page, "telecine_decodes_total") for page in pages(fleet)]
    assert decodes == [share["groups"] for share in shares.values()]
    assert sum(decodes) == 12
    uploaded = sum(metric(fleet, page, "telecine_uploaded_bytes_total") for page in pages(fleet))
    assert uploaded == sum(video.stat().st_size for video in exam.videos)
    for report in shown.stdout, (run / "report.html").read_text(), (run / "report.md").read_text():
        assert "replica 1" in report


def test_each_host_has_a_replica_with_its_own_gpu_behind_the_token(fleet):
    for host, page in zip(fleet.hosts, pages(fleet), strict=True):
        (replica,) = replicas_on(host)
        assert replica.environ()["CUDA_VISIBLE_DEVICES"] in ("0", "1")
        assert TOKEN not in str(replica.cmdline()) + str(replica.environ())
        assert page.startswith(f"https://{host.address}:")
        with pytest.raises(HTTPError, match="401"):
            scrape(page, "wrong", fleet.tls)
    with Client(fleet.address) as client:
        assert client.info().replicas == [":7000", f"{fleet.hosts[1].address}:7002"]
    with (
        Client(f"tls://{fleet.hosts[0].address}:7000", Credentials(token=None)) as stranger,
        pytest.raises(RequestError, match="needs a token"),
    ):
        stranger.info()


def kill_server(host):
    replicas_on(host)[0].kill()


def kill_keeper(host):
    replicas_on(host)[0].parent().kill()


def kill_host(host):
    host.kill()


@pytest.mark.parametrize(
    "kill",
    [kill_server, *(pytest.param(way, marks=pytest.mark.full) for way in (kill_keeper, kill_host))],
)
def test_killing_a_replica_in_mid_run_loses_nothing(fleet, exam, run, kill):
    restarts = metric(fleet, fleet.metrics_url, "telecine_replica_restarts_total")
    victim = next(host for host in reversed(fleet.hosts) if replicas_on(host))
    if kill is kill_host and victim is fleet.hosts[0]:
        pytest.skip("Ray has moved both replicas to its head")
    with part_way(exam.command(run, fleet.address, frames=4, at_once=1), run, 4) as client:
        client.send_signal(signal.SIGSTOP)
        assert len(records(run)) < 30
        kill(victim)
        client.send_signal(signal.SIGCONT)
        assert client.wait(120) == 0
        assert b"whose work moves to the others" in client.stderr.read()
    assert len(records(run)) == len({record["id"] for record in records(run)}) == 36
    assert results(run) == exam.answers[4]
    wait_until_whole(fleet, restarts + 1)
    assert sum(len(replicas_on(host)) for host in fleet.hosts) == 2
