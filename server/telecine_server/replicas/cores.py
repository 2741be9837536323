"""Divides a host's cores among its replicas, giving each those nearest its GPU."""

import subprocess
from collections.abc import Sequence, Set
from itertools import islice
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def share_cores(cores: list[int], nearest: Sequence[Set[int]]) -> list[list[int]]:
    """Equal shares, one for each set of nearest cores. Farther cores make up any shortfall."""
    count = len(nearest)
    if len(cores) < count:
        return [[cores[place * len(cores) // count]] for place in range(count)]
    sizes = [(n + 1) * len(cores) // count - n * len(cores) // count for n in range(count)]
    shares, free = [list[int]() for _ in nearest], dict.fromkeys(cores)
    for allowed in nearest, [set(cores)] * count:
        for share, size, near in zip(shares, sizes, allowed, strict=True):
            for core in [*islice((core for core in free if core in near), size - len(share))]:
                share.append(core)
                del free[core]
    return shares


def cores_near(gpu: str | None) -> set[int]:
    """Those on the NUMA node of a GPU, named as in CUDA_VISIBLE_DEVICES. Empty if unknown."""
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
