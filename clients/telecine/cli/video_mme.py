"""`telecine eval video-mme`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from telecine.cli import benchmark_options as common
from telecine.cli import sampling
from telecine.cli.report import check_answered, show_report
from telecine.errors import TelecineError
from telecine.types import DEFAULT_SERVER


class Subtitles(StrEnum):
    without = "without"
    with_ = "with"
    both = "both"


Only = Annotated[list[str] | None, Option(metavar="NAME", help="Only these. Repeatable.")]


def video_mme(
    context: typer.Context,
    data: Annotated[
        Path, typer.Argument(help="A hub name, the data set's folder, or a file of own questions.")
    ],
    out: common.Out,
    server: common.Servers = None,
    frames: sampling.Frames = None,
    sweep: Annotated[str | None, Option(metavar="8,16,32", help="A run for each --frames.")] = None,
    fps: sampling.Fps = None,
    rule: sampling.Rule = sampling.FrameRule.even,
    start: sampling.Start = 0.0,
    end: sampling.End = None,
    max_pixels: sampling.MaxPixels = None,
    keyframes: sampling.Keyframes = False,
    square_pixels: sampling.SquarePixels = False,
    duration: Only = None,
    domain: Only = None,
    task_type: Only = None,
    sample: Annotated[int | None, Option(min=1, help="Only this many videos, by --seed.")] = None,
    subtitles: Subtitles = Subtitles.without,
    all_subtitles: Annotated[bool, Option("--all-subtitles", help="Not only the frames'.")] = False,
    transcript: Annotated[bool, Option("--transcript", help="Also ask with a transcript.")] = False,
    speech_server: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Makes the transcripts.")
    ] = None,
    blind: Annotated[bool, Option("--blind", help="Show no video.")] = False,
    choices: Annotated[bool, Option("--choices", help="Take the likeliest letter.")] = False,
    rotations: Annotated[bool, Option("--rotations", help="Also rotate the options.")] = False,
    prompt: Annotated[Path | None, Option(metavar="FILE", help="Your own template.")] = None,
    max_tokens: common.MaxTokens = None,
    temperature: common.Temperature = 0.0,
    top_k: common.TopK = 0,
    top_p: common.Share = 1.0,
    min_p: common.Share = 0.0,
    presence_penalty: common.PresencePenalty = 0.0,
    repetition_penalty: common.RepetitionPenalty = 1.0,
    seed: common.Seed = 0,
    stop: common.Stop = None,
    thinking: common.Thinking = False,
    template_option: common.TemplateOptions = None,
    model: common.Model = None,
    key_env: common.KeyEnv = None,
    requests_per_minute: common.RequestsPerMinute = None,
    extra_body: common.ExtraBody = None,
    videos_at_once: Annotated[int, Option(min=1, max=256, help="For each server.")] = 8,
    reconnect_seconds: common.Reconnect = common.RECONNECT_SECONDS,
    preview_frames: Annotated[int, Option(min=0, max=64, help="Of each video, in the report.")] = 8,
) -> None:
    """Run Video-MME. The same command again resumes."""
    import asyncio

    from telecine.evals.evaluation import evaluate
    from telecine.evals.report.terminal import show
    from telecine.evals.tasks.video_mme import sweep as sweeping
    from telecine.evals.tasks.video_mme.benchmark import MAX_TOKENS, Options, VideoMME, load
    from telecine.evals.tasks.video_mme.entries import Selection
    from telecine.evals.tasks.video_mme.prompt import QUESTION
    from telecine.evals.templates import read_template

    if sweep and (frames or blind):
        raise TelecineError("--sweep sets the frames, so it cannot go with --frames or --blind")
    counts = _frame_counts(sweep) if sweep else None
    options = Options(
        frames=frames,
        sampling=sampling.read(context),
        generation=common.generation(context, MAX_TOKENS),
        selection=Selection(duration or (), domain or (), task_type or (), sample),
        subtitles=subtitles.value,
        all_subtitles=all_subtitles,
        transcript=transcript,
        speech_server=speech_server,
        blind=blind,
        choices=choices,
        rotations=rotations,
        template=read_template(prompt, ["question", "options"]) if prompt else QUESTION,
    )
    target = common.target(context, server or [DEFAULT_SERVER], videos_at_once)
    dataset = load(data, options)
    if counts:
        swept = asyncio.run(sweeping.sweep(dataset, options, counts, target, out, preview_frames))
        show(swept.title, swept.model, swept.notices, [swept.table])
        print(f"The plot is {out / 'sweep.html'}", file=sys.stderr)
        reports = swept.reports
    else:
        reports = [asyncio.run(evaluate(VideoMME(dataset, options), target, out, preview_frames))]
        show_report(reports[0])
    for report in reports:
        check_answered(report)


def _frame_counts(text: str) -> list[int]:
    counts = [part.strip() for part in text.split(",")]
    if not all(count.isdecimal() and int(count) for count in counts):
        raise TelecineError(f"--sweep takes frame counts such as 8,16,32, not {text!r}")
    return sorted(set(map(int, counts)))
