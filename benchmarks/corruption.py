"""Seeded corruptions of generated videos, each put to a server.

A fault is a hang, a crash, an internal error, or a blank or repeated frame given without an error.
"""

import argparse
import io
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from telecine import Client, RequestError, Video
from tests.support.media import clip, x265
from tests.support.servers import serving
from tests.support.tiny_families import write_family

_FRAMES = 30
_FORMATS = {
    "h264.mp4": {},
    "faststart.mp4": {"container_options": {"movflags": "faststart"}},
    "fragments.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc.mp4": x265("crf=28"),
    "h264.mkv": {},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "15"}},
    "h264.ts": {},
    "h264.flv": {},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"g": "15"}},
}


def corrupt(content: bytes, dice: random.Random) -> tuple[str, bytes]:
    at, length = dice.randrange(1, len(content)), dice.choice([1, 8, 200, 3000])
    start, part, end = content[:at], content[at : at + length], content[at + length :]
    flipped = bytearray(content)
    for _ in range(dice.choice([1, 5, 50])):
        flipped[dice.randrange(len(content))] ^= 1 << dice.randrange(8)
    kinds = {
        "cut short": start,
        "zeroed": start + bytes(len(part)) + end,
        "overwritten": start + dice.randbytes(len(part)) + end,
        "shortened": start + end,
        "doubled": start + part + part + end,
        "flipped": bytes(flipped),
    }
    return dice.choice(list(kinds.items()))


def _seen(client: Client, path: Path) -> list[np.ndarray]:
    (media,) = client.ask(Video(path, _FRAMES), "?", max_tokens=1).receipt.media
    pictures = client.preview(path, media.plan.frame_indices)
    return [np.asarray(Image.open(io.BytesIO(picture)), np.float32) for picture in pictures]


def _outcome(client: Client, path: Path, original: list[np.ndarray]) -> str:
    try:
        frames = _seen(client, path)
    except RequestError as error:
        refused = error.code in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
        return "refused" if refused else f"fault: {error.code}, {error}"
    if any(frame.std(axis=(0, 1)).max() < 3 for frame in frames):
        return "fault: a blank frame"
    if any(np.array_equal(*pair) for pair in pairwise(frames)):
        return "fault: a repeated frame"
    if len(frames) != len(original):
        return "frames missing"
    return "unharmed" if all(map(np.array_equal, frames, original)) else "pixels changed"


def trials(address: str, folder: Path, count: int) -> Iterator[tuple[str, str, float]]:
    """What was done to which file, the outcome, and the seconds that it took."""
    with Client(address, timeout=120) as client:
        paths = [clip(folder / name, _FRAMES, **encoding) for name, encoding in _FORMATS.items()]
        originals = [_seen(client, path) for path in paths]
        for seed in range(count):
            path, original = paths[seed % len(paths)], originals[seed % len(paths)]
            kind, content = corrupt(path.read_bytes(), random.Random(seed))
            damaged, started = path.with_stem(str(seed)), time.perf_counter()
            damaged.write_bytes(content)
            outcome = _outcome(client, damaged, original)
            yield f"{seed}: {path.name} {kind}", outcome, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with serving(write_family("internvl", folder / "model"), "transformers", folder) as server:
            results = list(trials(server.address, folder, args.count))
    outcomes = Counter(outcome for _, outcome, _ in results)
    notable = [f"{what}: {how}" for what, how, _ in results if how.startswith(("fault", "frames"))]
    slowest = round(max(seconds for *_, seconds in results), 2)
    print(json.dumps({**outcomes, "slowest_seconds": slowest, "notable": notable}, indent=1))
    raise SystemExit(any(outcome.startswith("fault") for outcome in outcomes))


if __name__ == "__main__":
    main()
