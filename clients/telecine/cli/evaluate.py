"""`telecine eval`, with a command for each registered benchmark."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from telecine.cli.flags import with_flags
from telecine.cli.help import Command
from telecine.cli.report import check_answered, show_report
from telecine.evals.registry import BENCHMARKS, benchmark_class
from telecine.options import Flags

if TYPE_CHECKING:
    from telecine.evals.task import Benchmark

Out = Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.", rich_help_panel="Run")]


class _Benchmarks(TyperGroup):
    """Lists the benchmarks from the registry, and imports only the one that is asked for."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name in BENCHMARKS:
            self.add_command(Command(name, help=_summary(name)))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, _command(name) if name else None, rest


app = typer.Typer(cls=_Benchmarks, help="Run a benchmark against a server.", no_args_is_help=True)


def _summary(name: str) -> str:
    return f"Run {BENCHMARKS[name].title}. The same command again resumes."


def _command(name: str) -> Any:
    benchmark = benchmark_class(name)

    def run(data: Path, out: Out, options: Any) -> None:
        _run(benchmark(data, options), out)

    run.__annotations__ |= {
        "data": Annotated[Path, typer.Argument(help=benchmark.data_help)],
        "options": Annotated[benchmark.options_type, Flags()],
    }
    examples = [f"telecine eval {name} {arguments}" for arguments in benchmark.examples]
    run.__doc__ = "\n".join([_summary(name), "Examples:", *examples])
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, cls=Command)(with_flags(run))
    return typer.main.get_command(single)


def _run(benchmark: "Benchmark", out: Path) -> None:
    import asyncio

    from telecine.evals.evaluation import evaluate
    from telecine.evals.multiple_choice.benchmark import MultipleChoiceBenchmark
    from telecine.evals.multiple_choice.sweep import run_sweep
    from telecine.evals.report.terminal import show

    if isinstance(benchmark, MultipleChoiceBenchmark) and benchmark.options.sweep:
        sweep = asyncio.run(run_sweep(benchmark, out))
        show(sweep.title, sweep.model, sweep.notices, [sweep.table])
        print(f"The plot is {out / 'sweep.html'}", file=sys.stderr)
        reports = sweep.reports
    else:
        reports = [asyncio.run(evaluate(benchmark, out))]
        show_report(reports[0])
    for report in reports:
        check_answered(report)
