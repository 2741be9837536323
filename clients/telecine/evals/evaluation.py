"""The one path by which every benchmark runs: check, ask, finish, report."""

from pathlib import Path

from telecine.evals.backends.connection import Connection, connect
from telecine.evals.previews import save_previews
from telecine.evals.report.files import write_report
from telecine.evals.report.report import Report
from telecine.evals.task import Benchmark


async def evaluate(benchmark: Benchmark, out: Path) -> Report:
    async with connect(benchmark.target) as connection:
        return await evaluate_on(connection, benchmark, out)


async def evaluate_on(connection: Connection, benchmark: Benchmark, out: Path) -> Report:
    await benchmark.check(connection)
    settings = {"benchmark": benchmark.name, **benchmark.settings()}
    with connection.open_run(out, settings, title=benchmark.title, data=benchmark.origin) as folder:
        groups = await benchmark.groups(connection, folder)
        await connection.run(groups, folder, "questions")
        await benchmark.finish(folder)
        try:
            await save_previews(connection.router, groups, folder, benchmark.preview_frames)
        finally:
            report = write_report(folder)
    return report
