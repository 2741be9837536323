"""A small image beside another client's four long videos, and when those videos are answered."""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from benchmarks.videos import FOLDER, SECONDS, make_video
from telecine import AsyncClient, Image, Video
from telecine.cli.demo import MODEL
from telecine.demo.local_server import local_server

_VIDEOS = 4
_TARGET_SLOWDOWN = 5


def _new_images(folder: Path) -> Iterator[Image]:
    """Each is different, so none is in the cache."""
    for number in count():
        path = folder / f"{number}.png"
        PIL.Image.new("RGB", (64, 64), (number % 256, number // 256, 0)).save(path)
        yield Image(path)


class _Timing(NamedTuple):
    seconds: float
    stages: dict[str, float]


async def _time(client: AsyncClient, media: Image | Video) -> _Timing:
    started = time.perf_counter()
    answer = await client.ask(media, "What is shown?", max_tokens=1)
    stages = {stage: round(seconds, 2) for stage, seconds in answer.receipt.stage_seconds.items()}
    return _Timing(time.perf_counter() - started, stages)


async def measure(address: str, folder: Path, frames: int, repeats: int) -> dict[str, Any]:
    """The videos run twice: alone, and then with the images beside them."""
    images, path = _new_images(folder), make_video(FOLDER, SECONDS["medium"], None)
    # Each has other frames, so they share no work.
    videos = (Video(path, frames, start=float(second)) for second in count())
    async with AsyncClient(address) as busy, AsyncClient(address) as other:

        def start_videos() -> "list[asyncio.Task[_Timing]]":
            return [asyncio.create_task(_time(busy, next(videos))) for _ in range(_VIDEOS)]

        await _time(busy, Video(path, 2))
        alone = [(await _time(other, next(images))).seconds for _ in range(repeats + 1)][1:]
        arrivals = [each.seconds for each in await asyncio.gather(*start_videos())]

        running, beside = start_videos(), list[_Timing]()
        while len(beside) < repeats and not all(video.done() for video in running):
            await asyncio.sleep(max(arrivals) / (2 * repeats + 2))
            beside.append(await _time(other, next(images)))
        for video in running:
            video.cancel()
        await asyncio.wait(running)
    worst = max(beside, key=lambda each: each.seconds)
    return {
        "image_alone_seconds": [round(seconds, 2) for seconds in alone],
        "image_beside_videos_seconds": [round(each.seconds, 2) for each in beside],
        "worst_slowdown": round(worst.seconds / statistics.median(alone), 1),
        "worst_stage_seconds": worst.stages,
        "target_slowdown": _TARGET_SLOWDOWN,
        "video_answers_at_seconds": [round(seconds, 1) for seconds in arrivals],
        # Four videos in perfect order give 0.625, and interleaved 1.
        "median_answer_at": round(statistics.median(arrivals) / max(arrivals), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--frames", type=int, default=32, help="for each video")
    parser.add_argument("--repeats", type=int, default=3, help="of the image")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server(args.model, "--cache-dir", f"{folder}/cache") as server,
    ):
        figures = asyncio.run(measure(server.address, Path(folder), args.frames, args.repeats))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
