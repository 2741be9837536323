"""One run for each of several frame counts, and accuracy against throughput."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from telecine.errors import TelecineError
from telecine.evals.backends.connection import connect
from telecine.evals.backends.model import Target
from telecine.evals.evaluation import evaluate_on
from telecine.evals.files import write_text
from telecine.evals.report.page import render
from telecine.evals.report.report import Report
from telecine.evals.report.text import markdown, write_csv
from telecine.evals.scoring import Table, estimate, label
from telecine.evals.stats import Estimate
from telecine.evals.tasks.video_mme.benchmark import Options, VideoMME
from telecine.evals.tasks.video_mme.entries import Dataset
from telecine.evals.tasks.video_mme.findings import STRICT


class Point(NamedTuple):
    frames: int
    condition: str
    score: Estimate
    speed: float
    cache_state: str


class Sweep(NamedTuple):
    title: str
    model: str
    notices: list[str]
    table: Table
    reports: list[Report]


async def sweep(
    dataset: Dataset,
    options: Options,
    counts: Sequence[int],
    target: Target,
    out: Path,
    preview_frames: int,
) -> Sweep:
    if (out / "run.json").exists():
        raise TelecineError(f"{out} holds a single run: choose another --out")
    reports = {}
    async with connect(target) as connection:
        for count in counts:
            benchmark, folder = VideoMME(dataset, replace(options, frames=count)), f"frames-{count}"
            if count == counts[0] and not (out / folder).exists():
                await benchmark.check(connection)
                await benchmark.send_ahead(connection)
            reports[count] = await evaluate_on(connection, benchmark, out / folder, preview_frames)
    return _write(reports, out)


def _write(reports: dict[int, Report], out: Path) -> Sweep:
    points = [
        Point(
            count, label(name), score, report.speed.questions_per_second, report.speed.cache_state
        )
        for count, report in reports.items()
        for name, outcomes in report.findings.conditions.items()
        if (score := estimate(outcomes, STRICT))
    ]
    notices = [
        f"frames-{n}: {notice}" for n, report in reports.items() for notice in report.notices
    ]
    if len({point.cache_state for point in points}) > 1:
        notices.insert(0, "Some runs found their videos cached, so the speeds are not alike.")
    table = Table(
        "By number of frames",
        ["frames", "condition", STRICT.name, "questions/s", "cache"],
        [[str(p.frames), p.condition, p.score, f"{p.speed:.2f}", p.cache_state] for p in points],
        "Out of 100, with 95% intervals. A run's speed is of all its conditions together.",
    )
    first = next(iter(reports.values()))
    result = Sweep(first.findings.title, first.model, notices, table, [*reports.values()])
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
        points=points,
        measure=STRICT.name,
        conditions=list(dict.fromkeys(point.condition for point in points)),
    )
    write_text(out / "sweep.html", page)
    return result
