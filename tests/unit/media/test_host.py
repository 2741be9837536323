"""A container's limits, on made-up cgroup trees."""

import os

import pytest
import torch

from telecine_media import host
from telecine_server.device import limit_threads

GIB = 2**30
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """On a host of 64 cores and 512 GiB. `mounts` gives each folder's root, type and options."""
    pages = {"SC_PHYS_PAGES": 512 * GIB // 4096, "SC_PAGE_SIZE": 4096}
    sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: pages.get(name) or sysconf(name))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr(host, "_PROC", tmp_path)

    def write(membership, mounts, files):
        lines = [
            f"40 32 0:37 {root} {tmp_path / folder} rw shared:4 - {kind} cgroup rw,{options}"
            for folder, (root, kind, options) in mounts.items()
        ]
        files = files | {"cgroup": membership, "mountinfo": "\n".join(lines)}
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    return write


def usable():
    return host.usable_cores(), host.usable_memory() / GIB


def test_with_no_cgroups_the_host_is_usable(cgroups):
    assert usable() == (64, 512)


def test_version_2_in_a_namespace(cgroups):
    files = {"fs/cpu.max": "250000 100000", "fs/memory.max": 8 * GIB, "fs/memory.high": "max"}
    cgroups("0::/", {"fs": ("/", "cgroup2", "nsdelegate")}, files)
    assert usable() == (3, 8)
    assert [host.usable_cores(sharers) for sharers in (2, 8)] == [2, 1]


def test_the_tightest_ancestor_decides(cgroups):
    files = {
        "fs/pods/cpu.max": "3200000 100000",
        "fs/pods/memory.max": 6 * GIB,
        "fs/pods/ours/cpu.max": "200000 50000",
        "fs/pods/ours/memory.max": 16 * GIB,
        "fs/pods/ours/task/cpu.max": "max 100000",
        "fs/pods/ours/task/memory.max": "max",
        "fs/pods/theirs/cpu.max": "100000 100000",
    }
    cgroups("0::/pods/ours/task", {"fs": ("/", "cgroup2", "")}, files)
    assert usable() == (4, 6)


@pytest.mark.parametrize(("root", "own"), [("/", "docker/ours/"), ("/docker/ours", "")])
def test_version_1_on_the_host_and_in_a_container(cgroups, root, own):
    mounts = {
        "cpuset": (root, "cgroup", "cpuset"),
        "cpu": (root, "cgroup", "cpu,cpuacct"),
        "memory": (root, "cgroup", "memory"),
        "unified": ("/", "cgroup2", ""),
    }
    files = {
        f"cpu/{own}cpu.cfs_quota_us": 200000,
        f"cpu/{own}cpu.cfs_period_us": 100000,
        f"cpu/{own}task/cpu.cfs_quota_us": -1,
        f"cpu/{own}task/cpu.cfs_period_us": 100000,
        f"memory/{own}memory.limit_in_bytes": 4 * GIB,
        f"memory/{own}task/memory.limit_in_bytes": V1_NO_LIMIT,
    }
    membership = "4:memory:/docker/ours/task\n3:cpu,cpuacct:/docker/ours/task\n2:cpuset:/\n0::/"
    cgroups(membership, mounts, files)
    assert usable() == (2, 4)


def test_limits_above_the_hosts_change_nothing(cgroups):
    files = {"fs/cpu.max": "12800000 100000", "fs/memory.max": 1024 * GIB}
    cgroups("0::/", {"fs": ("/", "cgroup2", "")}, files)
    assert usable() == (64, 512)


@pytest.mark.parametrize(
    ("device", "given", "threads", "variable"),
    [("cpu", None, [4], "4"), ("cuda", None, [4], None), ("cpu", "16", [], "16")],
)
def test_torch_keeps_to_the_quota(monkeypatch, device, given, threads, variable):
    chosen = []
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": given} if given else {})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    limit_threads(torch.device(device), 4)
    assert (chosen, os.environ.get("OMP_NUM_THREADS")) == (threads, variable)
