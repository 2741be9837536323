"""What gRPC and the pipeline add to the engine's time, and how fast a file is uploaded."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.timing import spread, timed
from benchmarks.videos import FOLDER, SECONDS, make_video
from telecine import Client, Video
from telecine.demo.local_server import local_server
from tests.support.tiny_families import write_family

_MEGABYTE = 10**6


def cached_question(client: Client, frames: int) -> dict[str, Any]:
    """The engine's time is the receipt's: from handing vLLM the request until its last token."""
    video, engine, added = Video(make_video(FOLDER, SECONDS["medium"], None), frames), [], []
    client.ask(video, "What happens?", max_tokens=1)
    for number in range(100):
        started = time.perf_counter()
        receipt = client.ask(video, f"What happens in part {number}?", max_tokens=1).receipt
        seconds = time.perf_counter() - started
        engine.append(1000 * receipt.stage_seconds["prefill"])
        added.append(1000 * seconds - engine[-1])
    figures = {"engine_ms": spread(engine), "added_ms": spread(added), "target_ms": 5}
    return {"frames": frames, "prompt_tokens": receipt.prompt_tokens, **figures}


def upload(client: Client, folder: Path, megabytes: int) -> dict[str, Any]:
    """A new file each time, with the hashing on both sides, beside simply writing that file.

    All are kept, as the server keeps its copies: pages just freed are far quicker to write to.
    """
    uploads, writes = [], []
    for number in range(5):
        content, path = os.urandom(_MEGABYTE) * megabytes, folder / f"{megabytes}-{number}"
        writes.append(megabytes / timed(partial(path.write_bytes, content)))
        os.sync()
        uploads.append(megabytes / timed(partial(client.upload, path)))
    rates = {"per_second": spread(uploads), "plain_write": spread(writes), "target": 500}
    return {"upload_megabytes": megabytes, **rates}


def measure(model: str, folder: Path, frames: list[int]) -> Iterator[dict[str, Any]]:
    with (
        local_server(model, "--cache-dir", str(folder / "cache")) as server,
        Client(server.address) as client,
    ):
        yield from (cached_question(client, count) for count in frames)
        yield from (upload(client, folder, size) for size in (10, 100, 1000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, a tiny random Qwen3-VL")
    parser.add_argument("--frames", type=int, nargs="+", default=[32, 320])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or str(write_family("qwen3_vl", Path(folder, "model")))
        for figures in measure(model, Path(folder), args.frames):
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
