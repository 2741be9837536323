"""One run for each of several frame counts, and accuracy against throughput."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from telecine.errors import TelecineError
from telecine.evals.backends.connection import connect
from telecine.evals.evaluation import evaluate_on
from telecine.evals.files import write_text
from telecine.evals.multiple_choice.benchmark import MultipleChoiceBenchmark
from telecine.evals.report.page import render
from telecine.evals.report.report import Report
from telecine.evals.report.text import markdown, write_csv
from telecine.evals.scoring import Table, estimate, label
from telecine.evals.stats import Estimate


class Point(NamedTuple):
    """The score and the speed of one condition at one frame count."""

    frames: int
    condition: str
    score: Estimate
    speed: float
    cache_state: str


class Sweep(NamedTuple):
    """The summary of a finished sweep, with each run's report."""

    title: str
    model: str
    notices: list[str]
    table: Table
    reports: list[Report]


async def run_sweep(benchmark: MultipleChoiceBenchmark, out: Path) -> Sweep:
    if (out / "run.json").exists():
        raise TelecineError(f"{out} holds a single run: choose another --out")
    reports: dict[int, Report] = {}
    async with connect(benchmark.target) as connection:
        for count in benchmark.options.sweep:
            single, folder = benchmark.with_frames(count), out / f"frames-{count}"
            if not reports and not folder.exists():
                await single.check(connection)
                await single.warm_up(connection)
            reports[count] = await evaluate_on(connection, single, folder)
    return _write(reports, out)


def _write(reports: dict[int, Report], out: Path) -> Sweep:
    first = next(iter(reports.values()))
    metric = first.scorecard.metrics[0]
    points = []
    for count, report in reports.items():
        speed, cache_state = report.speed.questions_per_second, report.speed.cache_state
        for condition, outcomes in report.scorecard.conditions.items():
            if score := estimate(outcomes, metric):
                points.append(Point(count, label(condition), score, speed, cache_state))
    notices = [
        f"frames-{n}: {notice}" for n, report in reports.items() for notice in report.notices
    ]
    if len({point.cache_state for point in points}) > 1:
        notices.insert(0, "Some runs found their videos cached, so the speeds are not alike.")
    table = Table(
        "By number of frames",
        ["frames", "condition", metric.name, "questions/s", "cache"],
        [[str(p.frames), p.condition, p.score, f"{p.speed:.2f}", p.cache_state] for p in points],
        "Out of 100, with 95% intervals. A run's speed is of all its conditions together.",
    )
    result = Sweep(first.scorecard.title, first.model, notices, table, [*reports.values()])
    write_text(out / "sweep.md", markdown(result.title, result.model, notices, [table]))
    write_csv(
        out / "sweep.csv",
        ["frames", "condition", "value", "low", "high", "count", "questions_per_second", "cache"],
        ([p.frames, p.condition, *vars(p.score).values(), p.speed, p.cache_state] for p in points),
    )
    page = render(
        "sweep.html",
        title=result.title,
        subject=result.model,
        notices=notices,
        table=table,
        points=[_with_interval(point) for point in points],
        metric=metric.name,
        conditions=list(dict.fromkeys(point.condition for point in points)),
    )
    write_text(out / "sweep.html", page)
    return result


def _with_interval(point: Point) -> Point:
    """A score that has no interval is plotted with one of no length."""
    if point.score.low is not None:
        return point
    value = point.score.value
    return point._replace(score=replace(point.score, low=value, high=value))
