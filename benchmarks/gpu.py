"""Runs every GPU test and benchmark, the riskiest first, and writes the figures as JSON.

It needs no weights or network. Each section has a process and a time limit of its own, so a crash
or a hang costs only that section. What the host lacks is reported, and is no failure.
"""

import argparse
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_HAS_GPU = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"


class Section(NamedTuple):
    generator: str  # Of figures. It raises on a failure.
    seconds: float
    arguments: tuple[str, ...] = ()


SECTIONS = {
    "server": Section("benchmarks.gpu_server:whole_server", 900, ("Qwen3-VL-8B",)),
    "decode-beside-busy-gpu": Section("benchmarks.gpu_decode:beside_busy_gpu", 300),
    "server-hybrid": Section("benchmarks.gpu_server:whole_server", 900, ("Qwen3.5-9B",)),
    "host": Section("benchmarks.gpu:host", 180),
    "tests": Section("benchmarks.gpu:tests", 1200),
    "pixel-kernel": Section("benchmarks.gpu_kernels:pixel_kernel", 180),
    "choice-kernel": Section("benchmarks.gpu_sampling:choices", 180),
    "fused-head": Section("benchmarks.gpu_sampling:fused_head", 300),
    "top-k-top-p": Section("benchmarks.gpu_sampling:top_k_top_p", 300),
    "tower": Section("benchmarks.gpu_kernels:tower", 180),
    "qwen3-tower": Section("benchmarks.gpu_tower:qwen_tower", 180, ("Qwen3-VL-8B",)),
    "qwen2.5-tower": Section("benchmarks.gpu_tower:qwen_tower", 180, ("Qwen2.5-VL-7B",)),
    "tower-busy": Section("benchmarks.gpu_pipeline:tower_busy", 300),
    **{
        f"throughput-{name}": Section("benchmarks.gpu_decode:throughput", 300, (name,))
        for name in ("pyav", "nvdec", "auto", "dali", "decord")
    },
    "peers": Section("benchmarks.gpu_decode:against_peers", 600),
}
_TESTS = (
    "tests/gpu/test_families.py",
    "tests/gpu/test_shares.py",
    "tests/gpu/kernels",
    "tests/integration/media",
    "tests/unit/media",
    "tests/unit/server/models/test_attention.py",
)


def host() -> Iterator[dict[str, Any]]:
    from telecine_server.doctor import examine

    yield from (finding._asdict() for finding in examine())


def tests() -> Iterator[dict[str, Any]]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", *_TESTS]
    subprocess.run(command, stdout=sys.stderr, check=True)
    yield {"passed": True}


def write_figures(generator: str, path: str, *arguments: str) -> None:
    """In a section's process. A line for each figure keeps those before a failure."""
    with Path(path).open("w", buffering=1) as file:
        try:
            for figure in pkgutil.resolve_name(generator)(*arguments):
                print(json.dumps(figure), file=file)
        except Exception as error:
            print(json.dumps({"failed": f"{type(error).__name__}: {error}"}), file=file)
            raise


def run_section(section: Section) -> list[dict[str, Any]]:
    """Its figures. If it did not end well, the last of them is `failed`."""
    code = "import sys, benchmarks.gpu as gpu; gpu.write_figures(*sys.argv[1:])"
    with tempfile.NamedTemporaryFile("r") as lines:
        command = [sys.executable, "-c", code, section.generator, lines.name, *section.arguments]
        with subprocess.Popen(command, process_group=0) as process:
            try:
                status = process.wait(section.seconds)
                failure = f"it ended with status {status}" if status else None
            except subprocess.TimeoutExpired:
                failure = f"it ran for over {section.seconds:g} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        figures = [json.loads(line) for line in lines]
    if failure and not (figures and "failed" in figures[-1]):
        figures.append({"failed": failure})
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu.json"))
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--seconds", type=float, help="for each section, in place of its own limit")
    args = parser.parse_args()
    # In a process of its own, so that this one holds no CUDA context.
    device = subprocess.check_output([sys.executable, "-c", _HAS_GPU], text=True).strip()
    if not device:
        os.environ["TRITON_INTERPRET"] = "1"
    report: dict[str, Any] = {
        "device": device or "no GPU: these figures mean nothing",
        "cores": len(os.sched_getaffinity(0)),
        "failed": [],
    }
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        section, started = SECTIONS[name], time.monotonic()
        figures = run_section(section._replace(seconds=args.seconds or section.seconds))
        report[name] = figures
        if figures and "failed" in figures[-1]:
            report["failed"].append(name)
        seconds = time.monotonic() - started
        print(f"{name}, {seconds:.0f} s:", json.dumps(figures, indent=1), file=sys.stderr)
        args.out.write_text(json.dumps(report, indent=1) + "\n")  # Kept if the rest is cut short.
    if report["failed"]:
        sys.exit(f"failed: {', '.join(report['failed'])}")


if __name__ == "__main__":
    main()
