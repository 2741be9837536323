"""Replicas on a real Ray cluster of two hosts."""

import json
import os
import shutil
import ssl
import subprocess
import sys
from types import SimpleNamespace
from urllib.error import HTTPError

import psutil
import pytest

from telecine import Client, Credentials, RequestError
from telecine.demo.local_server import local_server
from tests.support.access import TOKEN, certificate, scrape
from tests.support.metrics import MetricsPage
from tests.support.servers import eventually
from tests.support.two_hosts import ray_cluster, two_hosts

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl"),
]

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
def supervisor(cluster, tiny_model, tmp_path_factory):
    folder, head = tmp_path_factory.mktemp("server"), cluster.hosts[0]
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
        local_server(str(tiny_model), *options, env=env, under=head.enter) as started,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TELECINE_TOKEN", TOKEN)
        patch.setenv("TELECINE_TLS_CA", str(authority[0]))
        yield SimpleNamespace(**started._asdict(), tls=context, hosts=cluster.hosts)


def targets(supervisor):
    """The URLs of the replicas' metrics pages, as Prometheus finds them."""
    found = json.loads(
        scrape(supervisor.metrics_url.replace("/metrics", "/targets"), TOKEN, supervisor.tls)
    )
    return [f"{each['labels']['__scheme__']}://{each['targets'][0]}/metrics" for each in found]


def metrics(supervisor, url):
    return MetricsPage(scrape(url, TOKEN, supervisor.tls))


def restarts(supervisor):
    return metrics(supervisor, supervisor.metrics_url).total("telecine_replica_restarts_total")


def replicas_on(host):
    processes = [psutil.Process(pid) for pid in host.pids() if psutil.pid_exists(pid)]
    return [each for each in processes if "telecine_server.replicas.replica" in each.cmdline()]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--replicas=2"], "needs a token"),
        (["--replicas=3", "--tensor-parallel=2"], "room for 2 of the 3 replicas"),
    ],
)
def test_what_the_cluster_cannot_do_is_refused(cluster, tiny_model, options, cause):
    command = [*cluster.hosts[0].enter, sys.executable, "-m", "telecine", "serve", tiny_model]
    run = subprocess.run(
        [*command, *cluster.options, *options], env=ENV, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (1, "")
    assert cause in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


def test_the_answers_are_one_servers_and_each_video_is_decoded_once(supervisor, workload, cli, run):
    workload.check_a_cold_run(
        cli,
        run,
        supervisor.address,
        lambda: [metrics(supervisor, url) for url in targets(supervisor)],
    )


def test_each_host_has_a_replica_with_its_own_gpu_behind_the_token(supervisor):
    for host, page in zip(supervisor.hosts, targets(supervisor), strict=True):
        (replica,) = replicas_on(host)
        assert replica.environ()["CUDA_VISIBLE_DEVICES"] in ("0", "1")
        assert TOKEN not in str(replica.cmdline()) + str(replica.environ())
        assert page.startswith(f"https://{host.address}:")
        with pytest.raises(HTTPError, match="401"):
            scrape(page, "wrong", supervisor.tls)
    with Client(supervisor.address) as client:
        assert client.info().replicas == [":7000", f"{supervisor.hosts[1].address}:7002"]
    with (
        Client(f"tls://{supervisor.hosts[0].address}:7000", Credentials(token=None)) as stranger,
        pytest.raises(RequestError, match="needs a token"),
    ):
        stranger.info()


def kill_server(host):
    replicas_on(host)[0].kill()


def kill_actor(host):
    replicas_on(host)[0].parent().kill()


def kill_host(host):
    host.kill()


@pytest.mark.parametrize("kill", [kill_server, kill_actor, kill_host])
def test_killing_a_replica_in_mid_run_loses_nothing(supervisor, workload, cli, run, kill):
    before = restarts(supervisor)
    victim = next(host for host in reversed(supervisor.hosts) if replicas_on(host))
    if kill is kill_host and victim is supervisor.hosts[0]:
        pytest.skip("Ray has moved both replicas to its head")
    workload.check_a_run_that_loses_a_replica(cli, run, supervisor.address, lambda: kill(victim))
    eventually(lambda: restarts(supervisor) == before + 1 and len(targets(supervisor)) == 2, 180)
    assert sum(len(replicas_on(host)) for host in supervisor.hosts) == 2
