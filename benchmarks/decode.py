"""Times `telecine frames` against torchcodec, from opening a file until its RGB frames are there.

Each timing is a fresh process, with its imports done and the file in the page cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.ffmpeg_libraries import torchcodec_environment
from benchmarks.videos import SECONDS, make_video

# Its seek mode, FFmpeg's threads (0 for all cores), and whether to run a decoder on each core.
PEERS = {
    "torchcodec": ("exact", 0, False),  # As transformers calls it.
    "torchcodec, decoder per core": ("exact", 1, True),
    "torchcodec, decoder per core, approximate": ("approximate", 1, True),
}


def _run_peer(peer: str, path: str, indices: list[int], pictures: str | None) -> dict[str, Any]:
    import torch
    from torchcodec.decoders import VideoDecoder

    seek_mode, threads, split = PEERS[peer]
    parts = np.array_split(indices, len(os.sched_getaffinity(0)) if split else 1)

    def decode(part: Any) -> Any:
        decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=threads)
        return decoder.get_frames_at(torch.tensor(part)).data

    started = time.perf_counter()
    with ThreadPoolExecutor(len(parts)) as pool:
        batches = list(pool.map(decode, [part for part in parts if len(part)]))
    result = {"seconds": time.perf_counter() - started}
    if pictures:
        frames = (frame.permute(1, 2, 0).numpy() for batch in batches for frame in batch)
        result["identical"] = all(
            np.array_equal(frame, np.asarray(Image.open(Path(pictures, f"{index}.png"))))
            for index, frame in zip(indices, frames, strict=True)
        )
    return result


def _json_of(*arguments: object, env: dict[str, str] | None = None) -> Any:
    command = [sys.executable, "-m", *map(str, arguments)]
    return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)


def compare(path: Path, frames: int, repeats: int, env: dict[str, str]) -> dict[str, Any]:
    ours = "telecine", "frames", path, "--frames", frames, "--json"

    def peer(name: str, pictures: str | None = None) -> Any:
        job = json.dumps([name, str(path), indices, pictures])
        return _json_of("benchmarks.decode", "--peer", job, env=env)

    with tempfile.TemporaryDirectory() as pictures:
        indices = _json_of(*ours, "--out", pictures)["frame_indices"]
        identical = peer("torchcodec", pictures)["identical"]
    seconds: dict[str, list[float]] = {name: [] for name in ("telecine", *PEERS)}
    for _ in range(repeats):  # By turns, so that a noisy spell falls on all alike.
        for name, times in seconds.items():
            times.append((peer(name) if name in PEERS else _json_of(*ours))["seconds"])
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return {
        "video": path.name,
        "frames": frames,
        "identical_frames": identical,
        "seconds": {name: [round(t, 3) for t in sorted(times)] for name, times in seconds.items()},
        "speed_up": {name: round(medians[name] / medians["telecine"], 2) for name in PEERS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="by default, three that it makes")
    parser.add_argument("--footage", type=Path, help="a video to loop, in place of drawn texture")
    parser.add_argument("--frames", type=int, nargs="+", default=[64])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("build/videos"))
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        print(json.dumps(_run_peer(*json.loads(args.peer))))
        return
    videos = args.videos or [make_video(args.folder, s, args.footage) for s in SECONDS.values()]
    with torchcodec_environment() as env:
        for path in videos:
            for frames in args.frames:
                print(json.dumps(compare(path, frames, args.repeats, env)), flush=True)


if __name__ == "__main__":
    main()
