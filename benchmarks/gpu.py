"""Runs every GPU test and benchmark, and writes the figures as JSON.

It needs no vLLM, gRPC, weights or network. What the host lacks is reported, and the rest is run.
"""

import argparse
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# Each is a generator of figures, and its arguments.
SECTIONS = {
    "host": ["benchmarks.gpu:host"],
    "pixel-kernel": ["benchmarks.gpu_kernels:pixel_kernel"],
    "choice-kernel": ["benchmarks.gpu_sampling:choices"],
    "fused-head": ["benchmarks.gpu_sampling:fused_head"],
    "top-k-top-p": ["benchmarks.gpu_sampling:top_k_top_p"],
    "tower": ["benchmarks.gpu_kernels:tower"],
    "tower-busy": ["benchmarks.gpu_pipeline:tower_busy"],
    "tests": ["benchmarks.gpu:tests"],
    **{
        f"throughput-{name}": ["benchmarks.gpu_decode:throughput", name]
        for name in ("pyav", "nvdec", "auto", "dali", "decord")
    },
    "peers": ["benchmarks.gpu_decode:against_peers"],
}
_TESTS = "tests/kernels", "tests/server/decode", "tests/server/models/test_attention.py"


def host() -> Iterator[dict[str, Any]]:
    from telecine_server.doctor import examine

    yield from (finding._asdict() for finding in examine())


def tests() -> Iterator[dict[str, Any]]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", *_TESTS]
    run = subprocess.run(command, capture_output=True, text=True)
    yield {"passed": run.returncode == 0, "output": (run.stdout + run.stderr).splitlines()[-200:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu.json"))
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    device = torch.cuda.get_device_name() if on_gpu else "no GPU: these figures mean nothing"
    report: dict[str, Any] = {"device": device, "cores": len(os.sched_getaffinity(0))}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        function, *arguments = SECTIONS[name]
        figures = report[name] = []
        try:
            for figure in pkgutil.resolve_name(function)(*arguments):
                figures.append(figure)
        except Exception as error:
            figures.append({"did_not_run": f"{type(error).__name__}: {error}"})
        print(name, json.dumps(figures, indent=1), file=sys.stderr)
        args.out.write_text(json.dumps(report, indent=1) + "\n")  # Kept if the rest is cut short.
    sys.exit(not all(figure.get("passed") for figure in report.get("tests", [])))


if __name__ == "__main__":
    main()
