"""Times telecine's decoding against peers, from opening a file until its RGB frames are there.

Imports and starting the workers are not timed, and the file is in the page cache.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.ffmpeg_libraries import torchcodec_environment
from benchmarks.peers import CPU_PEERS
from benchmarks.videos import FOLDER, SECONDS, make_video
from telecine_media.export import FramesReport, export_frames
from telecine_media.frame_sampling import FrameSampling


def ours(path: Path, frames: int, decoder: str, out: Path | None = None) -> FramesReport:
    """What `telecine frames` runs."""
    return asyncio.run(export_frames(path, FrameSampling(frames), decoder, out))


def peer(name: str, path: Path, indices: list[int], pictures: str | None = None) -> Any:
    job = json.dumps([name, str(path), indices, pictures])
    with torchcodec_environment() as env:
        command = [sys.executable, "-m", "benchmarks.peers", job]
        run = subprocess.run(command, env=env, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{name}: {run.stderr.strip().splitlines()[-1:]}")
    return json.loads(run.stdout.splitlines()[-1])


def compare(
    path: Path, frames: int, repeats: int, decoder: str, peers: Iterable[str]
) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {name: [] for name in ("telecine", *peers)}
    for _ in range(repeats):  # By turns, so that a noisy spell falls on all alike.
        shown = ours(path, frames, decoder)
        for name, times in seconds.items():
            run = shown if name == "telecine" else peer(name, path, shown["frame_indices"])
            times.append(run["seconds"])
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return {
        "video": path.name,
        "frames": frames,
        "decoder": shown["decoder"],
        "seconds": {name: [round(t, 3) for t in sorted(times)] for name, times in seconds.items()},
        "speed_up": {name: round(medians[name] / medians["telecine"], 2) for name in peers},
    }


def identical_to_torchcodec(path: Path) -> bool:
    with tempfile.TemporaryDirectory() as pictures:
        indices = ours(path, 64, "pyav", Path(pictures))["frame_indices"]
        return bool(peer("torchcodec", path, indices, pictures)["identical"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="by default, three that it makes")
    parser.add_argument("--footage", type=Path, help="a video to loop, in place of drawn texture")
    parser.add_argument("--frames", type=int, nargs="+", default=[8, 64, 768])
    parser.add_argument("--decoder", default="pyav")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for path in args.videos or [make_video(FOLDER, s, args.footage) for s in SECONDS.values()]:
        print(json.dumps({"video": path.name, "identical": identical_to_torchcodec(path)}))
        for frames in args.frames:
            print(
                json.dumps(compare(path, frames, args.repeats, args.decoder, CPU_PEERS)), flush=True
            )


if __name__ == "__main__":
    main()
