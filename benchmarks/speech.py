"""Transcripts' errors and times, beside transformers' own pipeline with the same Whisper."""

import argparse
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from nltk.metrics import distance
from transformers import pipeline

from benchmarks.timing import spread, timed
from benchmarks.videos import SECONDS
from telecine import Client
from telecine.demo.local_server import local_server
from telecine_media.audio import SAMPLE_RATE
from tests.support.questions import distinct_copy
from tests.support.speech import RATE, at_level, mixed, music, noise, sounding_clip, speaker
from tests.support.tiny_families import write_family

_WHO = "My brother", "The teacher", "A young doctor", "Our neighbour", "The old farmer", "Her son"
_DID = "painted", "carried", "found", "sold", "washed", "opened"
_WHAT = "a red door", "the heavy box", "two green bottles", "the small window", "a wooden boat"
_WHEN = "before breakfast", "on Monday", "after the storm"

distance.MAX_DISTANCE_INPUT_LEN = 10_000  # The long scene has more words than NLTK's default.


def talk(seconds: int, pause: float, decibels: int = -22) -> tuple[dict[float, Any], str]:
    """Sentences by their start times, and their text."""
    say, sounds, said, clock = speaker(), {}, [], pause
    sentences = [f"{' '.join(words)}." for words in product(_WHO, _DID, _WHAT, _WHEN)]
    for sentence in map(str, np.random.default_rng(0).permutation(sentences)):
        sounds[clock] = at_level(say(sentence), decibels)
        said.append(sentence)
        if (clock := clock + len(sounds[clock]) / RATE + pause) > seconds:
            break
    return sounds, " ".join(said)


def scenes() -> Iterator[tuple[str, dict[float, Any], str]]:
    """Each scene's name, its sounds by their start times, and what is said."""
    short = SECONDS["short"]
    yield "speech", *talk(short, 0.3)
    yield "long speech", *talk(10 * short, 0.3)
    yield "quiet speech", *talk(short, 0.3, decibels=-60)
    for name, background in ("music", music), ("noise", noise):
        for pace, pause in ("speech", 0.3), ("sparse speech", 8):
            sounds, said = talk(short, pause)
            yield f"{pace} over {name}", {0: mixed(background(short + 5), sounds)}, said
        yield name, {0: background(short)}, ""
    yield "tone", {0: at_level(np.sin(np.arange(short * RATE) * 0.1), -20)}, ""


def word_errors(said: str, written: str) -> dict[str, int]:
    """The word error rate's two counts, without regard to case or punctuation."""
    right, found = (re.findall(r"\w+", text.lower()) for text in (said, written))
    return {"words_said": len(right), "word_errors": distance.edit_distance(right, found)}


def peer(model: str) -> Callable[[Path], str]:
    """In chunks and batches, which is its faster way with long sound."""
    on_gpu = torch.cuda.is_available()
    dtype = torch.float16 if on_gpu else torch.float32
    hear: Any = pipeline("automatic-speech-recognition", model, dtype=dtype, chunk_length_s=30)

    def transcribe(video: Path) -> str:
        resample = av.AudioResampler("flt", "mono", SAMPLE_RATE).resample
        with av.open(video) as container:
            parts = [p.to_ndarray()[0] for f in container.decode(audio=0) for p in resample(f)]
        greedy = {"num_beams": 1, "task": "transcribe"}
        heard = hear(
            np.concatenate(parts), batch_size=8, return_timestamps=True, generate_kwargs=greedy
        )
        return str(heard["text"])

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scenes", nargs="+", help="Only the scenes with these names.")
    parser.add_argument("--no-peer", action="store_true", help="Leave transformers out.")
    args, fresh = parser.parse_args(), count()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = "--engine", "transformers", "--speech-model", args.model, "--cache-dir", name
        with (
            local_server(str(write_family("qwen3_vl", folder / "model")), *options) as server,
            Client(server.address) as client,
        ):

            def ours(video: Path) -> str:
                return " ".join(each.text for each in client.transcribe(video).segments)

            systems = {"telecine": ours, "telecine, again": ours}
            if not args.no_peer:
                systems["transformers"] = peer(args.model)
            for scene, sounds, said in scenes():
                if args.scenes and scene not in args.scenes:
                    continue
                video = Path(sounding_clip(folder / "scene.mp4", sounds, codec="aac"))
                errors = {name: word_errors(said, hear(video)) for name, hear in systems.items()}
                times = {name: list[float]() for name in systems}
                for _ in range(args.repeats):
                    copy = distinct_copy(video, folder / "copy.mp4", next(fresh))
                    for system, hear in systems.items():
                        times[system].append(timed(partial(hear, copy)))
                for system, each in times.items():
                    row = {"scene": scene, "system": system} | errors[system]
                    print(json.dumps(row | {"seconds": spread(each)}), flush=True)


if __name__ == "__main__":
    main()
