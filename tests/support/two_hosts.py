"""A real Ray cluster on two hosts, each a network namespace with no route beyond the other."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import pytest

_RAY = """
from telecine_server.replicas.cluster import leave_out_api_server
leave_out_api_server()
from ray.scripts.scripts import main
main()
"""


class Host(NamedTuple):
    """A network namespace that plays one host. Put `enter` before a command to run it there."""

    namespace: str
    address: str

    @property
    def enter(self):
        return "ip", "netns", "exec", self.namespace

    def pids(self):
        return [int(pid) for pid in _ip(f"netns pids {self.namespace}").split()]

    def kill(self):
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


@contextmanager
def two_hosts():
    """Yields two hosts on one bridge, or skips the test where they cannot be made."""
    # From the range set aside for testing networks.
    bridge, subnet = f"tc{os.getpid()}", f"198.18.{os.getpid() % 256}"
    try:
        _ip(f"link add {bridge} type bridge")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with ExitStack() as undo:
        undo.callback(_ip, f"link del {bridge}")
        _ip(f"addr add {subnet}.1/24 dev {bridge}")
        _ip(f"link set {bridge} up")
        hosts = [Host(f"{bridge}-{n}", f"{subnet}.{n}") for n in (2, 3)]
        for host in hosts:
            name = host.namespace
            _ip(f"netns add {name}")
            undo.callback(_ip, f"netns del {name}")
            undo.callback(host.kill)
            _ip(f"link add {name} up master {bridge} type veth peer name eth0 netns {name}")
            undo.callback(_ip, f"link del {name}")
            _ip(f"-n {name} addr add {host.address}/24 dev eth0")
            _ip(f"-n {name} link set eth0 up")
            _ip(f"-n {name} link set lo up")
        yield hosts


@contextmanager
def ray_cluster(hosts, env):
    """Yields the cluster's address. Each host claims two GPUs, and Ray does not check for them."""
    address = f"{hosts[0].address}:6379"
    with ExitStack() as stack:
        for host in hosts:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            stack.callback(host.kill)
            role = ["--head", "--include-dashboard=false", "--disable-usage-stats"]
            command = [
                *(*host.enter, sys.executable, "-c", _RAY, "start", f"--temp-dir={folder}"),
                *(role if host is hosts[0] else [f"--address={address}"]),
                *(f"--node-ip-address={host.address}", "--num-cpus=2", "--num-gpus=2"),
                "--object-store-memory=100000000",
            ]
            subprocess.run(command, env=env, check=True, timeout=120, stdout=subprocess.DEVNULL)
        yield address
