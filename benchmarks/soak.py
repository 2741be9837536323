"""A long mixed load on a tiny model, with a tenth of the requests bad or cancelled.

It reports good requests that failed or changed their answers, and memory and descriptors over time.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from telecine import AsyncClient, Image, MediaId, Message, Query, RequestError, Video
from tests.support.media import ball, clip
from tests.support.servers import serving
from tests.support.tiny_families import write_family

_CLIENTS = 8
_SAME_PROBABILITY = 0.05  # bfloat16 sums differ with the batch.
# Small enough that every cache and budget fills, and turns over, within the first minutes.
SMALL_BUDGETS = (
    *("--device-cache-gb", 0.001, "--host-cache-gb", 0.002, "--disk-cache-gb", 0.005),
    *("--max-model-len", 4096, "--vllm-option", "num_gpu_blocks_override=200"),
)


class Load:
    def __init__(self, folder: Path, videos: int) -> None:
        self._videos = [clip(folder / f"{n}.mp4", 30, seed=900 + n) for n in range(videos)]
        ball("red", size=(160, 120)).save(folder / "ball.png")
        self._image, cut = Image(folder / "ball.png"), folder / "cut.mp4"
        cut.write_bytes(self._videos[0].read_bytes()[:3000])
        self._bad = [
            Query([Message([Video(cut), "?"])]),
            Query([Message([Image(cut), "?"])]),
            Query([Message([Video(MediaId("0" * 64)), "?"])]),
            Query([Message("?")], top_p=7),
            Query([Message([Video(self._videos[0], 5000), "?"])]),
        ]
        self._first_answers: dict[str, float] = {}
        self.outcomes, self.faults = Counter[str](), list[str]()

    def _good(self, dice: random.Random) -> Query:
        video = Video(dice.choice(self._videos), dice.randint(1, 12))
        parts = dice.choice([[video], [video], [video, self._image], [self._image], []])
        written = {"max_tokens": dice.randint(1, 8), "thinking": False}
        options = dice.choice(
            [
                *[{"choices": ["A", "B"]}] * 3,
                written | {"stop": ["e"]},
                written | {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
                written | {"presence_penalty": 1.5, "logprobs": 2},
            ]
        )
        return Query([Message([*parts, "Why" + "?" * dice.randint(0, 20)])], **options)

    async def stream(self, client: AsyncClient, seed: int, until: float) -> None:
        dice = random.Random(seed)
        with client.batch() as in_batch:
            while time.monotonic() < until:
                roll, ask = dice.random(), dice.choice([client.generate, in_batch])
                if roll < 0.05:
                    with suppress(RequestError):
                        await ask(dice.choice(self._bad))
                        self.faults.append("a bad request was answered")
                    self.outcomes["bad"] += 1
                    continue
                query, cancels = self._good(dice), roll < 0.1
                try:
                    async with asyncio.timeout(dice.uniform(0, 2) ** 2 if cancels else 600):
                        answer = await (client.generate if cancels else ask)(query)
                except (RequestError, TimeoutError) as error:
                    if cancels and isinstance(error, TimeoutError):
                        self.outcomes["cancelled"] += 1
                    else:
                        self.faults.append(repr(error))
                    continue
                self.outcomes["good"] += 1
                if query.choices:
                    now = answer.choice_probabilities["A"]
                    if (
                        abs(self._first_answers.setdefault(str(query), now) - now)
                        > _SAME_PROBABILITY
                    ):
                        self.faults.append(f"another answer to {query}")


def footprint(pid: int) -> dict[str, int]:
    """Of the server with its decoders and engine."""
    memory = descriptors = 0
    for process in psutil.Process(pid), *psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            memory += process.memory_info().rss
            descriptors += process.num_fds()
    return {"megabytes": round(memory / 1e6), "descriptors": descriptors}


async def soak(address: str, pid: int, load: Load, streams: int, seconds: float) -> list[Any]:
    clients, until = [AsyncClient(address) for _ in range(_CLIENTS)], time.monotonic() + seconds
    running = asyncio.gather(
        *(load.stream(clients[n % _CLIENTS], n, until) for n in range(streams))
    )
    footprints = []
    while not (await asyncio.wait([running], timeout=seconds / 10))[0]:
        footprints.append(footprint(pid))
    await running
    await asyncio.gather(*(client.close() for client in clients))
    return footprints


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--streams", type=int, default=64)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, load = write_family("qwen3_5", folder / "model"), Load(folder, 40)
        with serving(model, "vllm", folder, *SMALL_BUDGETS) as server:
            running = soak(
                server.address, server.process.pid, load, args.streams, args.minutes * 60
            )
            footprints = asyncio.run(running)
    print(json.dumps({**load.outcomes, "faults": load.faults[:20], "footprints": footprints}))
    raise SystemExit(bool(load.faults))


if __name__ == "__main__":
    main()
