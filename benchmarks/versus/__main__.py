"""Times telecine beside `vllm serve` and lmms-eval, on the same model, files and prompts.

Loading a model and a warm-up are not timed. Every cold run is on copies that no cache has seen.
The exit status is 1 if a system failed or did other work. A missed target is only reported.
"""

import argparse
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.versus.cases import SLOW_SYSTEMS
from benchmarks.versus.display import lines, write_chart
from benchmarks.versus.host import describe_host
from benchmarks.versus.inputs.jobs import Inputs
from benchmarks.versus.inputs.own_images import own_images
from benchmarks.versus.inputs.own_videos import own_videos
from benchmarks.versus.inputs.tiny_models import TINY_MODELS, write_tiny
from benchmarks.versus.options import chosen_cases, parse
from benchmarks.versus.results import Results, is_sound
from benchmarks.versus.schedule import Schedule, together
from benchmarks.versus.work import Setup
from telecine.errors import TelecineError
from telecine.evals.multiple_choice.options import Selection
from telecine.evals.tasks.video_mme.dataset import read_dataset

_WARM_UP_SECONDS = 2


def _schedule(args: argparse.Namespace, workspace: Path) -> Schedule:
    cases, videos = chosen_cases(args), []
    if any(case.frames for case in cases):
        data = args.data or own_videos(args.set, args.seconds, args.footage)
        videos = read_dataset(data, partial(Selection(sample=args.videos).apply, seed=0)).entries
    inputs = Inputs(videos, own_images(workspace, args.images, args.set))
    clip = read_dataset(own_videos("warm-up", [_WARM_UP_SECONDS])).entries
    warm_up = Inputs(clip, own_images(workspace, 1, "warm-up"))
    own = {"set": args.set, "seconds": args.seconds, "footage": [f.name for f in args.footage]}
    about: dict[str, Any] = {"data": args.data.name} if args.data else own
    about |= {"video_bytes": {entry.video_id: entry.size_bytes for entry in videos}}
    about = describe_host() | {"inputs": about | {"images": args.images}}
    return Schedule(cases, inputs, warm_up, Results(args.out / "results.json", cases, about))


def _measure(args: argparse.Namespace, schedule: Schedule, workspace: Path) -> None:
    models = {
        name: str(write_tiny(name, workspace / name)) if name in TINY_MODELS else name
        for name in dict.fromkeys(model for case in schedule.cases for model in case.models)
    }
    for systems in together(args.systems, torch.cuda.is_available()):
        repeats = args.slow_repeats if systems[0] in SLOW_SYSTEMS else args.repeats
        (log := args.out / f"{'+'.join(systems)}.log").unlink(missing_ok=True)
        for name, model in models.items():
            peers = args.lmms_eval_python, args.vllm_best_arguments, args.vllm_decode_threads
            setup = Setup(model, args.dtype, args.max_model_len, workspace, log, *peers)
            schedule.run(systems, name, setup, repeats)


def main() -> None:
    args = parse(__doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers stop too.
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out.resolve()) as workspace:
        schedule = _schedule(args, Path(workspace))
        try:
            _measure(args, schedule, Path(workspace))
        finally:
            summary = schedule.results.summary()
            write_chart(summary, args.out / "results.svg")
            print(*lines(summary), sep="\n")
    if not is_sound(summary):
        sys.exit("A system failed, or did not do the same work.")


if __name__ == "__main__":
    try:
        main()
    except TelecineError as error:
        sys.exit(str(error))
