"""`telecine judge`."""

from typing import Annotated

from telecine.cli.flags import with_flags
from telecine.cli.report import Run, show_report
from telecine.errors import TelecineError
from telecine.evals.tasks.contextual.options import AssessmentOptions, ItemRunOptions
from telecine.options import Flags


@with_flags
def judge(
    run: Run,
    options: Annotated[AssessmentOptions, Flags()],
    run_options: Annotated[ItemRunOptions, Flags("Run")],
) -> None:
    """Judge or score a finished ConTextual run, without answering again.

    Examples:
      telecine judge runs/val --judge https://api.openai.com/v1 --judge-model gpt-4o
      telecine judge runs/val --metric bertscore
    """
    import asyncio

    from telecine.evals.tasks.contextual.assessment import Assessment, assess

    if not (options.judge or options.metrics or options.ratings):
        raise TelecineError("give --judge, --metric or --ratings")
    show_report(asyncio.run(assess(run, Assessment(options, run_options))))
