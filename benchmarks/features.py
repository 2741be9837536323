"""Every other feature, by the command line and from Python, at its usual size and ten times it.

Runs are answered by stand-ins, and single calls by a tiny Qwen3-VL, so the time is telecine's.
"""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from PIL import Image as Picture

from benchmarks.stand_ins import start_stand_ins
from benchmarks.timing import spread, timed
from benchmarks.videos import FOLDER, SECONDS, make_video
from telecine import Client, Image, Message, Query, Video
from telecine.demo.local_server import local_server
from telecine.evals.tasks.contextual.dataset import CATEGORIES
from tests.support.questions import distinct_copy, write_questions
from tests.support.tiny_families import write_family

# A name with the size, and the call to time.
Features = Iterator[tuple[str, Callable[[], object]]]

_REPEATS = 3

_fresh = count()


def telecine(*arguments: object) -> None:
    command = [Path(sys.executable).with_name("telecine"), *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr)


def video_mme(folder: Path, scale: int, server: str) -> Features:
    videos = [folder / f"{n}.mp4" for n in range(900 * scale)]
    for video in videos:
        video.write_text(video.name)
    table, runs = write_questions(folder / "questions.csv", videos), list[Path]()

    def evaluate() -> None:
        runs.append(folder / f"run-{next(_fresh)}")
        options = "--server", server, "--preview-frames", 0
        telecine("eval", "video-mme", table, "--out", runs[-1], *options)

    size = f"{3 * len(videos)} questions"
    yield f"eval video-mme, {size}", evaluate
    results = runs[0] / "results.without_subtitles.json"
    yield f"score video-mme, {size}", partial(telecine, "score", "video-mme", results)
    yield f"report, {size}", partial(telecine, "report", runs[0])
    yield f"compare, {size}", partial(telecine, "compare", runs[0], runs[-1])


def contextual(folder: Path, scale: int, server: str) -> Features:
    (folder / "images").mkdir()
    table, items, runs = folder / "items.csv", 506 * scale, list[Path]()
    picture = Picture.effect_mandelbrot((1280, 960), (-2, -1, 1, 1), 50).convert("RGB")
    picture.save(folder / "picture.jpg")
    with table.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["image_url", "instruction", "response", "category"])
        for n in range(items):
            distinct_copy(folder / "picture.jpg", folder / "images" / f"{n}.jpg", n)
            kind = CATEGORIES[n % len(CATEGORIES)]
            rows.writerow([f"images/{n}.jpg", f"What is in {n}?", "A curled black shape.", kind])

    def evaluate(*options: object) -> None:
        runs.append(folder / f"run-{next(_fresh)}")
        telecine("eval", "contextual", table, "--out", runs[-1], "--server", server, *options)

    def judge_afresh() -> None:
        telecine("judge", runs[0], "--judge", server, "--judge-max-tokens", 1 + next(_fresh))

    yield f"eval contextual, judged, {items} items", partial(evaluate, "--judge", server)
    yield f"eval contextual, 2 shots, {items} items", partial(evaluate, "--shots", 2)
    yield f"judge, {items} items", judge_afresh
    score = "score", "contextual", runs[0] / "judgments.json", "--data", table
    yield f"score contextual, {items} items", partial(telecine, *score)


def cache(folder: Path, scale: int, server: str) -> Features:
    entries, clears = 900 * scale, count()

    def fill(name: object) -> Path:
        (tokens := folder / str(name) / "tokens-v1").mkdir(parents=True)
        for n in range(entries):
            (tokens / f"{n:064}").write_bytes(b"0")
        return tokens.parent

    yield f"cache, {entries} entries", partial(telecine, "cache", "--cache-dir", fill("shown"))
    full = [fill(number) for number in range(_REPEATS)]
    clear = "cache", "clear", "--cache-dir"
    yield f"cache clear, {entries} entries", lambda: telecine(*clear, full[next(clears)])


def calls(folder: Path, scale: int, client: Client, server: str) -> Features:
    source, frames = make_video(FOLDER, SECONDS["medium"], None), 32 * scale
    Picture.effect_noise((1280 * scale // 2, 960), 64).convert("RGB").save(folder / "still.jpg")

    def unseen(path: Path = source) -> Path:
        return distinct_copy(path, folder / f"unseen{path.suffix}", next(_fresh))

    ask = "What?", "--server", server, "--frames", frames, "--max-tokens", 1
    yield f"frames, {frames}", partial(telecine, "frames", source, "--frames", frames)
    saving = "frames", source, "--frames", frames, "--out", folder / "frames"
    yield f"frames --out, {frames}", partial(telecine, *saving)
    yield f"ask, cold, {frames} frames", lambda: telecine("ask", unseen(), *ask)
    yield f"Client.ask, cold, {frames} frames", lambda: _ask(client, Video(unseen(), frames))
    _ask(client, video := Video(source, frames))
    yield f"ask, cached, {frames} frames", partial(telecine, "ask", source, *ask)
    yield f"Client.ask, cached, {frames} frames", partial(_ask, client, video)
    still = folder / "still.jpg"
    yield f"Client.ask, image of {0.6 * scale:g} MP", lambda: _ask(client, Image(unseen(still)))
    yield f"Client.plan, cold, {frames} frames", lambda: client.plan(Video(unseen(), frames))
    indices = range(0, 6 * scale * 200, 200)
    yield f"Client.preview, {len(indices)} frames", partial(client.preview, source, indices)
    long = Query([Message("Go on.")], max_tokens=256 * scale)
    yield f"Client.stream, {long.max_tokens} tokens", lambda: list(client.stream(long))
    many = [Query([Message([video, f"{n}?"])], max_tokens=1) for n in range(100 * scale)]
    yield f"Client.evaluate, {len(many)} cached", lambda: list(client.evaluate(many))


def _ask(client: Client, shown: Video | Image) -> None:
    client.ask(shown, "What?", max_tokens=1)


def main() -> None:
    def report(features: Features) -> None:
        for name, call in features:
            seconds = spread([timed(call) for _ in range(_REPEATS)])
            print(json.dumps({"feature": name, "seconds": seconds}), flush=True)

    report((name, partial(telecine, name)) for name in ("--help", "doctor"))
    stand_ins = start_stand_ins(8)
    for scale in 1, 10:
        for benchmark in video_mme, contextual, cache:
            with tempfile.TemporaryDirectory() as folder:
                report(benchmark(Path(folder), scale, stand_ins))
    with tempfile.TemporaryDirectory() as folder:
        model = write_family("qwen3_vl", Path(folder, "model"))
        with (
            local_server(str(model), "--cache-dir", f"{folder}/cache") as server,
            Client(server.address) as client,
        ):
            for scale in 1, 10:
                report(calls(Path(folder), scale, client, server.address))


if __name__ == "__main__":
    main()
