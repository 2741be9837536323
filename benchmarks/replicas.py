"""Two replicas with a core each, against one server with one core, through `telecine eval`.

The model is a tiny random Qwen3-VL. Every run has files that no server has seen.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.videos import FOLDER, make_video
from telecine.demo.local_server import local_server
from tests.support.questions import distinct_copy, write_questions
from tests.support.tiny_families import write_family

_LENGTHS = 20, 40, 81, 160


def evaluate(table: Path, address: str, *options: str) -> dict[str, Any]:
    """The run's own figures, from its summary."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "telecine", "eval", "video-mme", str(table), "--out", run]
        options = "--server", address, "--preview-frames", "0", *options
        subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
        throughput: dict[str, Any] = json.loads(Path(run, "summary.json").read_text())["throughput"]
    return throughput


def measure(model: Path, replicas: int, args: argparse.Namespace) -> list[dict[str, Any]]:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:replicas]))
    sources = [make_video(FOLDER, seconds, args.footage) for seconds in _LENGTHS]
    with tempfile.TemporaryDirectory() as folder:
        options = "--replicas", str(replicas), "--engine", args.engine, "--cache-dir", folder
        with local_server(str(model), *options, under=["taskset", "-c", cores]) as server:

            def run(numbers: range) -> dict[str, Any]:
                videos = [
                    distinct_copy(sources[n % len(sources)], Path(folder, f"{n}.mp4"), n)
                    for n in numbers
                ]
                table = write_questions(Path(folder, "questions.csv"), videos)
                return evaluate(table, server.address, "--frames", "16", "--max-tokens", "1")

            run(range(2))  # Each replica's first video loads code.
            count = args.videos
            return [run(range(n * count, (n + 1) * count)) for n in range(1, args.repeats + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--footage", type=Path, help="a video to loop, in place of drawn texture")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--videos", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    medians = []
    with tempfile.TemporaryDirectory() as folder:
        model = write_family("qwen3_vl", Path(folder))
        for replicas in 1, 2:
            runs = measure(model, replicas, args)
            assert all(run["cache_state"] == "cold" for run in runs)
            seconds = [round(run["seconds"], 2) for run in runs]
            medians.append(statistics.median(seconds))
            shares = [[share["groups"] for share in run["replicas"].values()] for run in runs]
            print(json.dumps({"replicas": replicas, "seconds": seconds, "videos": shares}))
    print(json.dumps({"speed_up": round(medians[0] / medians[1], 2), "target": 1.8}))


if __name__ == "__main__":
    main()
