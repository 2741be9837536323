"""`telecine eval contextual` and `telecine judge`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from telecine.cli import benchmark_options as common
from telecine.cli.common import cache_folder
from telecine.cli.report import Run, check_answered, show_report
from telecine.errors import TelecineError
from telecine.types import DEFAULT_SERVER

if TYPE_CHECKING:
    from telecine.evals.backends.model import Target
    from telecine.evals.tasks.contextual.assessment import Assessment

# Each step of a long answer costs a server much the same for many items as for few.
_AT_ONCE, _AT_ONCE_FOR_A_URL = 128, 16


class Baseline(StrEnum):
    ocr = "ocr"
    layout_ocr = "layout-ocr"
    layout_ocr_caption = "layout-ocr-caption"


AtOnce = Annotated[
    int | None,
    Option(
        min=1,
        max=256,
        help="For each server.",
        show_default=f"{_AT_ONCE}, or {_AT_ONCE_FOR_A_URL} for a URL",
    ),
]
JudgeAddress = Annotated[str | None, Option(metavar="ADDRESS", help="HOST:PORT, or a URL.")]
JudgePrompt = Annotated[Path | None, Option(metavar="FILE", help="In place of telecine's rubric.")]
JudgeImage = Annotated[bool, Option("--judge-image", help="Show the judge the image too.")]
JudgeMaxTokens = Annotated[int | None, Option(min=1, show_default="512")]
Metrics = Annotated[
    list[str] | None, Option(metavar="NAME[=MODEL]", help="bertscore or bleurt. Repeatable.")
]
Ratings = Annotated[Path | None, Option(metavar="FILE", help="People's ratings of the answers.")]


def contextual(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="A hub name, a table, or the table's folder.")],
    out: common.Out,
    server: common.Servers = None,
    images: Annotated[
        Path | None, Option(exists=True, file_okay=False, metavar="DIR", show_default="DATA/images")
    ] = None,
    judge: JudgeAddress = None,
    judge_prompt: JudgePrompt = None,
    judge_image: JudgeImage = False,
    judge_max_tokens: JudgeMaxTokens = None,
    judge_model: common.Model = None,
    judge_key_env: common.KeyEnv = None,
    judge_requests_per_minute: common.RequestsPerMinute = None,
    judge_extra_body: common.ExtraBody = None,
    metric: Metrics = None,
    ratings: Ratings = None,
    baseline: Annotated[Baseline | None, Option(help="Give text in place of the image.")] = None,
    captioner: Annotated[
        str | None, Option(metavar="ADDRESS", help="Writes captions.", show_default="the server")
    ] = None,
    captioner_model: common.Model = None,
    captioner_key_env: common.KeyEnv = None,
    shots: Annotated[int, Option(min=0, help="Worked examples before each item.")] = 0,
    examples: Annotated[
        Path | None, Option(metavar="DATA", help="Where they come from.", show_default="DATA")
    ] = None,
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
    at_once: AtOnce = None,
    reconnect_seconds: common.Reconnect = common.RECONNECT_SECONDS,
) -> None:
    """Run ConTextual. The same command again resumes."""
    import asyncio

    from telecine.evals.evaluation import evaluate
    from telecine.evals.tasks.contextual.benchmark import MAX_TOKENS, ConTextual, Options

    options = Options(
        cache=cache_folder(None),
        generation=common.generation(context, MAX_TOKENS),
        images=images,
        baseline=baseline.value if baseline else None,
        captioner=_target(context, [captioner], "captioner") if captioner else None,
        shots=shots,
        examples=examples,
    )
    target = _target(context, server or [DEFAULT_SERVER])
    report = asyncio.run(evaluate(ConTextual(data, options, _assessment(context)), target, out))
    show_report(report)
    check_answered(report)


def judge(
    context: typer.Context,
    run: Run,
    judge: JudgeAddress = None,
    judge_prompt: JudgePrompt = None,
    judge_image: JudgeImage = False,
    judge_max_tokens: JudgeMaxTokens = None,
    judge_model: common.Model = None,
    judge_key_env: common.KeyEnv = None,
    judge_requests_per_minute: common.RequestsPerMinute = None,
    judge_extra_body: common.ExtraBody = None,
    metric: Metrics = None,
    ratings: Ratings = None,
    at_once: AtOnce = None,
    reconnect_seconds: common.Reconnect = common.RECONNECT_SECONDS,
) -> None:
    """Judge or score a finished ConTextual run, without answering again."""
    import asyncio

    from telecine.evals.tasks.contextual.assessment import assess

    if not (judge or metric or ratings):
        raise TelecineError("give --judge, --metric or --ratings")
    show_report(asyncio.run(assess(run, _assessment(context))))


def _target(context: typer.Context, addresses: list[str], role: str = "") -> "Target":
    from telecine.evals.backends.model import is_url

    usual = _AT_ONCE_FOR_A_URL if any(map(is_url, addresses)) else _AT_ONCE
    return common.target(context, addresses, context.params["at_once"] or usual, role)


def _assessment(context: typer.Context) -> "Assessment":
    from telecine.evals.tasks.contextual import judging, verdicts
    from telecine.evals.tasks.contextual.assessment import Assessment
    from telecine.evals.tasks.contextual.metrics import parse_metrics
    from telecine.evals.templates import read_template

    given, chosen = context.params, None
    if given["judge"]:
        file = given["judge_prompt"]
        chosen = judging.Judge(
            _target(context, [given["judge"]], "judge"),
            read_template(Path(file), verdicts.BLANKS) if file else verdicts.RUBRIC,
            given["judge_image"],
            given["judge_max_tokens"] or judging.MAX_TOKENS,
        )
    elif stray := [name for name, value in given.items() if value and name.startswith("judge_")]:
        raise TelecineError(f"--{stray[0].replace('_', '-')} needs --judge")
    ratings = Path(given["ratings"]) if given["ratings"] else None
    return Assessment(chosen, parse_metrics(given["metric"] or ()), ratings)
