"""A server's time and peak memory for 200 to 2,048 frames of a one-hour 720p video.

The model is a tiny random Qwen3.5 with the real processor, so all but the prefill is telecine's.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.videos import FOLDER, make_video
from telecine import Client, Video
from telecine.demo.local_server import local_server
from tests.support.tiny_families import write_family


def resident_bytes(server: psutil.Process) -> int:
    total = 0
    for process in server, *server.children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def measure(client: Client, server: psutil.Process, idle: int, video: Video) -> dict[str, Any]:
    peak, started = idle, time.perf_counter()
    with ThreadPoolExecutor() as thread:
        asking = thread.submit(client.ask, video, "What happens?", choices=["A", "B"])
        while not asking.done():
            peak = max(peak, resident_bytes(server))
            time.sleep(0.05)
    first, seconds = asking.result().receipt, time.perf_counter() - started
    second = client.ask(video, "And what happens after that?", choices=["A", "B"]).receipt
    return {
        "frames": video.frames,
        "prompt_tokens": first.prompt_tokens,
        "seconds": round(seconds, 1),
        "added_mb": round((peak - idle) / 1e6),
        "stage_seconds": {stage: round(each, 1) for stage, each in first.stage_seconds.items()},
        "second_question_seconds": round(time.perf_counter() - started - seconds, 3),
        "second_question_prefilled": second.prompt_tokens - second.cached_prompt_tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--footage", type=Path, help="A video to loop, in place of drawn texture.")
    parser.add_argument("--frames", type=int, nargs="+", default=[200, 500, 1000, 2000, 2048])
    parser.add_argument("--frame-pixels", type=int, default=256 * 128, help="0: the processor's.")
    args, options = parser.parse_known_args()
    path = make_video(FOLDER, 3600, args.footage)
    if args.frame_pixels:  # Otherwise frames shrink as they grow in number, and the work is level.
        budget = json.dumps({"shortest_edge": 4096, "longest_edge": 4096 * args.frame_pixels})
        options += "--video-option", f"size={budget}"
    with tempfile.TemporaryDirectory() as folder:
        model = write_family("qwen3_5", Path(folder, "model"))
        options += "--cache-dir", f"{folder}/cache", "--media-root", str(FOLDER)
        with local_server(str(model), *options) as running, Client(running.address) as client:
            server = psutil.Process(running.process.pid)
            client.plan(Video(path, 2))
            idle = resident_bytes(server)
            for frames in args.frames:
                video = Video(path, frames, max_pixels=args.frame_pixels or None)
                print(json.dumps(measure(client, server, idle, video)), flush=True)


if __name__ == "__main__":
    main()
