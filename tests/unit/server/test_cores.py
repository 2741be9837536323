import os

from hypothesis import given
from hypothesis import strategies as st

from telecine_server.replicas import cores
from telecine_server.replicas.cores import cores_near, share_cores


@given(st.integers(1, 200), st.lists(st.sets(st.integers(0, 250)), min_size=1, max_size=16))
def test_every_core_is_used_and_the_shares_are_equal(count, nearest):
    shares = share_cores(list(range(count)), nearest)
    assert {core for share in shares for core in share} == set(range(count))
    assert sum(map(len, shares)) == max(count, len(nearest))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert all(shares)


def test_a_replica_takes_the_cores_of_its_gpus_node_first():
    even, odd = set(range(0, 8, 2)), set(range(1, 8, 2))
    assert share_cores([*range(8)], [odd, even, odd, even]) == [[1, 3], [0, 2], [5, 7], [4, 6]]
    assert share_cores([*range(8)], [odd, odd]) == [[1, 3, 5, 7], [0, 2, 4, 6]]


def test_a_gpus_cores_come_from_its_pci_device(tmp_path, monkeypatch):
    (tmp_path / "0000:3b:00.0").mkdir()
    (tmp_path / "0000:3b:00.0/local_cpus").write_text("00000001,0000000c\n")
    program = tmp_path / "nvidia-smi"
    program.write_text('#!/bin/sh\n[ "$3" = --id=5 ] && echo 00000000:3B:00.0\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(cores, "_PCI_DEVICES", tmp_path)
    assert cores_near("5") == {2, 3, 32}
    assert cores_near("6") == cores_near(None) == set()
