"""Transcripts of synthetic speech, beside transformers' own pipeline with the same Whisper."""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from transformers import pipeline

from benchmarks.timing import spread, timed
from benchmarks.videos import SECONDS
from telecine import Client
from telecine.demo.local_server import local_server
from telecine_media.audio import SAMPLE_RATE
from tests.support.questions import distinct_copy
from tests.support.speech import RATE, sounding_clip, speaker
from tests.support.tiny_families import write_family

_WHO = "My brother", "The teacher", "A young doctor", "Our neighbour", "The old farmer", "Her son"
_DID = "painted", "carried", "found", "sold", "washed", "opened"
_WHAT = "a red door", "the heavy box", "two green bottles", "the small window", "a wooden boat"
_WHEN = "before breakfast", "on Monday", "after the storm"


def talk(path: Path, seconds: int) -> Path:
    say, sounds, clock = speaker(), {}, 0.0
    sentences = [f"{' '.join(words)}." for words in product(_WHO, _DID, _WHAT, _WHEN)]
    for sentence in np.random.default_rng(0).permutation(sentences):
        sounds[clock] = say(str(sentence))
        if (clock := clock + len(sounds[clock]) / RATE + 0.3) > seconds:
            break
    return Path(sounding_clip(path, sounds, codec="aac"))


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

            systems = {"telecine": ours, "telecine, again": ours, "transformers": peer(args.model)}
            for seconds in SECONDS["short"], 10 * SECONDS["short"]:
                video = talk(folder / "talk.mp4", seconds)
                words = {name: len(hear(video).split()) for name, hear in systems.items()}
                times = {name: list[float]() for name in systems}
                for _ in range(args.repeats):
                    copy = distinct_copy(video, folder / "copy.mp4", next(fresh))
                    for system, hear in systems.items():
                        times[system].append(timed(partial(hear, copy)))
                for system, each in times.items():
                    row = {"speech_seconds": seconds, "system": system, "words": words[system]}
                    print(json.dumps(row | {"seconds": spread(each)}), flush=True)


if __name__ == "__main__":
    main()
