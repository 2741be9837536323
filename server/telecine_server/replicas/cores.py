"""Divides a host's cores among its replicas, giving each those nearest its GPU."""

import subprocess
from collections.abc import Sequence, Set
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def share_cores(cores: list[int], nearest: Sequence[Set[int]]) -> list[list[int]]:
    """Returns an equal share of the cores for each replica, given the cores nearest each."""
    count = len(nearest)
    if len(cores) < count:
        return [[cores[index * len(cores) // count]] for index in range(count)]
    sizes = [(n + 1) * len(cores) // count - n * len(cores) // count for n in range(count)]
    shares: list[list[int]] = [[] for _ in nearest]
    free = list(cores)
    # Every replica first takes its nearest cores. Any others then make up the shortfall.
    for allowed_by_replica in nearest, [set(cores)] * count:
        for share, size, allowed in zip(shares, sizes, allowed_by_replica, strict=True):
            candidates = [core for core in free if core in allowed]
            for core in candidates[: size - len(share)]:
                share.append(core)
                free.remove(core)
    return shares


def cores_near(gpu: str | None) -> set[int]:
    """Returns the cores on a GPU's NUMA node, if known. `gpu` is as in CUDA_VISIBLE_DEVICES."""
    if gpu is None:
        return set()
    query = ["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader", f"--id={gpu}"]
    try:
        address = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
        # nvidia-smi gives the PCI domain eight digits, and the kernel at least four.
        domain, _, rest = address.stdout.strip().lower().partition(":")
        mask = (_PCI_DEVICES / f"{int(domain, 16):04x}:{rest}" / "local_cpus").read_text()
        bits = int(mask.replace(",", ""), 16)
    except (OSError, ValueError, subprocess.SubprocessError):
        return set()
    return {core for core in range(bits.bit_length()) if bits >> core & 1}
