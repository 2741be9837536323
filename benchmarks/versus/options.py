"""The command line, and the cases that it chooses."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from benchmarks.versus.cases import CASES, SLOW_SYSTEMS, Case
from benchmarks.versus.inputs.tiny_models import TINY_MODELS
from benchmarks.versus.schedule import SYSTEMS
from benchmarks.videos import SECONDS

_NAMES = [case.name for case in CASES]


def parse(description: str | None, arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.versus", description=description)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/versus"), help="for the JSON, chart and logs")
    add("--only", nargs="+", choices=_NAMES, default=_NAMES, help="restart brings cold with it")
    add("--systems", nargs="+", choices=list(SYSTEMS), default=list(SYSTEMS))
    add("--repeats", type=_positive, default=3)
    add("--slow-repeats", type=_positive, default=1, help=f"for {' and '.join(SLOW_SYSTEMS)}")
    tiny = " or ".join(TINY_MODELS)
    add("--model", nargs="+", help=f"for every case, in place of its own: hub name, folder, {tiny}")
    add("--dtype", default="bfloat16", help="for the servers; lmms-eval always takes bfloat16")
    add("--max-model-len", type=_positive, help="by default, what fits")
    add("--frames", type=_positive, help="by default 32, and 16 with real weights")
    add("--answer-tokens", type=_positive, help="for images; by default 300")
    add("--images", type=_positive, default=16, help="how many")
    add("--data", type=Path, help="a Video-MME folder, in place of the benchmark's own videos")
    add("--videos", type=_positive, default=9, help="how many of --data's, evenly by duration")
    add("--set", choices=["tuning", "held-out"], default="tuning", help="of its own videos")
    add("--seconds", type=_positive, nargs=3, default=list(SECONDS.values()), help="their lengths")
    add("--footage", type=Path, nargs="+", default=[], help="to loop, in place of drawn texture")
    add("--lmms-eval-python", type=Path, help="the interpreter of an environment with lmms-eval")
    add("--vllm-best-arguments", type=shlex.split, default=[], help="more of them, in one string")
    add("--vllm-decode-threads", type=int, default=0, help="per video, at its best; 0: all cores")
    args = parser.parse_args(arguments)
    for path in filter(None, [args.lmms_eval_python, *args.footage]):
        if not path.is_file():
            parser.error(f"no such file: {path}")
    return args


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    earlier = {row.again for case in CASES if case.name in args.only for row in case.rows}
    cases = [case for case in CASES if case.name in {*args.only, *earlier}]
    return [
        replace(
            case,
            models=args.model or case.models,
            frames=case.frames and (args.frames or case.frames),
            max_tokens=case.max_tokens if case.frames else args.answer_tokens or case.max_tokens,
        )
        for case in cases
    ]


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number
