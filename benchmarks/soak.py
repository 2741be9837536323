"""A long mixed load on a tiny model, with a hard limit of 1,024 open files on both sides.

A tenth of the requests are bad or cancelled. Beside them run prompts of 1,000 images, and uploads
that never finish. It fails if a good request fails or changes its answer, if a stored file is lost,
or if the idle server's descriptors, processes or memory still grow in the second half.
"""

import argparse
import asyncio
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.soak_load import Load
from telecine import AsyncClient
from telecine_server.cache.entry_file import DamagedEntry, read_entry
from telecine_server.storage.media_file import hash_file
from tests.support.servers import Server, eventually, serving
from tests.support.tiny_families import write_family

_CLIENTS = 8
_ALBUM_STREAMS = 3
_SETTLE_SECONDS = 3  # For connections to close, and for cancelled work's last writes.
# Over the first half's peak, by when the caches have filled and the largest batches have run.
_ALLOWED_GROWTH = {"megabytes": 200, "descriptors": 80, "processes": 0, "client_descriptors": 32}
# Small enough that every cache and budget fills, and turns over, within the first minutes.
SMALL_BUDGETS = (
    *("--device-cache-gb", 0.001, "--host-cache-gb", 0.002, "--disk-cache-gb", 0.005),
    *("--max-model-len", 8192, "--vllm-option", "num_gpu_blocks_override=200"),
)


async def soak(address: str, load: Load, streams: int, seconds: float, seed: int = 0) -> None:
    """Runs one round, on new connections."""
    until = time.monotonic() + seconds
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(AsyncClient(address)) for _ in range(_CLIENTS)]
        work = [load.ask_albums] * _ALBUM_STREAMS + [load.ask_mixed] * streams
        await asyncio.gather(
            load.abort_uploads(address, random.Random(seed), until),
            *(
                ask(clients[n % _CLIENTS], random.Random(f"{seed} {n}"), until)
                for n, ask in enumerate(work)
            ),
        )


def process_tree(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def footprint(pid: int) -> dict[str, int]:
    """Of the server with its decoders and engine."""
    total = Counter[str]()
    for process in process_tree(pid):
        with suppress(psutil.Error):
            megabytes = round(process.memory_info().rss / 1e6)
            total.update(megabytes=megabytes, descriptors=process.num_fds(), processes=1)
    return dict(total)


def stored_uploads(cache: Path) -> set[Path]:
    return set(cache.glob("uploads-v1/[!.]*"))


def lost_files(cache: Path, earlier_uploads: set[Path]) -> list[str]:
    """Checks an idle server's folder. Its uploads are far within their budget, so none may go."""
    uploads = stored_uploads(cache)
    faults = [f"{path} was removed" for path in earlier_uploads - uploads]
    faults += [f"{path} is damaged" for path in uploads if hash_file(path) != path.name]
    faults += [f"{path} was left half-written" for path in cache.glob("*/.*")]
    for path in cache.glob("tokens-v1/[!.]*"):
        try:
            read_entry(path, path.name)
        except DamagedEntry:
            faults.append(f"{path} is damaged")
    return faults


def run_rounds(server: Server, load: Load, args: argparse.Namespace) -> list[dict[str, int]]:
    """Returns the idle server's footprint after each round, and adds any loss to the faults."""
    pid, footprints = server.process.pid, list[dict[str, int]]()
    processes = set(process_tree(pid))
    for number in range(args.rounds):
        uploads = stored_uploads(server.cache)
        seconds = args.minutes * 60 / args.rounds
        asyncio.run(soak(server.address, load, args.streams, seconds, seed=number))
        eventually(lambda: server.metric("telecine_requests_in_flight") == 0)
        time.sleep(_SETTLE_SECONDS)
        load.faults += lost_files(server.cache, uploads)
        load.faults += [f"process {each.pid} ended" for each in processes if not each.is_running()]
        processes = set(process_tree(pid))
        footprints.append(footprint(pid) | {"client_descriptors": psutil.Process().num_fds()})
        print(f"round {number + 1}: {footprints[-1]}, {len(load.faults)} faults", file=sys.stderr)
    first_half, last = footprints[: (len(footprints) + 1) // 2], footprints[-1]
    for name, allowed in _ALLOWED_GROWTH.items():
        peak = max(each[name] for each in first_half)
        if last[name] > peak + allowed:
            load.faults.append(f"{name} grew from {peak} to {last[name]}")
    return footprints


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--images", type=int, default=1000, help="in each many-image prompt")
    parser.add_argument("--open-files", type=int, default=1024)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (args.open_files, args.open_files))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, load = write_family("qwen3_5", folder / "model"), Load(folder, 40, args.images)
        with serving(model, "vllm", folder, *SMALL_BUDGETS) as server:
            footprints = run_rounds(server, load, args)
    print(json.dumps({**load.outcomes, "faults": load.faults[:20], "footprints": footprints}))
    raise SystemExit(bool(load.faults))


if __name__ == "__main__":
    main()
