"""The one path by which every benchmark runs: check, ask, finish, report."""

from pathlib import Path

from telecine.evals.backends.connection import Connection, connect
from telecine.evals.backends.model import Target
from telecine.evals.previews import save_previews
from telecine.evals.report.files import write_report
from telecine.evals.report.report import Report
from telecine.evals.task import Benchmark

PREVIEW_FRAMES = 8


async def evaluate(
    benchmark: Benchmark, target: Target, out: Path, preview_frames: int = PREVIEW_FRAMES
) -> Report:
    async with connect(target) as connection:
        return await evaluate_on(connection, benchmark, out, preview_frames)


async def evaluate_on(
    connection: Connection, benchmark: Benchmark, out: Path, preview_frames: int
) -> Report:
    await benchmark.check(connection)
    context = {"title": benchmark.title, "data": benchmark.data}
    with connection.open_run(out, benchmark.settings(), **context) as folder:
        groups = await benchmark.groups(connection, folder)
        await connection.run(groups, folder, "questions")
        await benchmark.finish(folder)
        try:
            await save_previews(connection.router, groups, folder, preview_frames)
        finally:
            report = write_report(folder)
    return report
