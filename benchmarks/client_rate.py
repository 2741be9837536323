"""The questions a second that one client process can drive, when the replicas take no time."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.replicas import evaluate
from benchmarks.stand_ins import FRAMES, start_stand_ins
from telecine import Client, Message, Query, Video
from tests.support.questions import write_questions


def through_python(address: str, videos: list[Path]) -> float:
    queries = [Query([Message([Video(v, FRAMES), f"{n}?"])]) for v in videos for n in range(3)]
    with Client(address) as client:
        started = time.perf_counter()
        answered = sum(bool(result.answer) for result in client.evaluate(queries, 1024))
        return answered / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--videos", type=int, nargs="+", default=[900, 9000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    address = start_stand_ins(args.replicas)
    for count in args.videos:
        with tempfile.TemporaryDirectory() as folder:
            videos = [Path(folder, f"{n}.mp4") for n in range(count)]
            for video in videos:
                video.write_text(video.name)
            table = write_questions(Path(folder, "questions.csv"), videos)
            runs = [evaluate(table, address, f"--frames={FRAMES}") for _ in range(args.repeats)]
            rates = {
                "eval": sorted(round(run["questions_per_second"]) for run in runs),
                "python": sorted(round(through_python(address, videos)) for _ in runs),
            }
        print(json.dumps({"questions": 3 * count, "questions_per_second": rates, "target": 2000}))


if __name__ == "__main__":
    main()
