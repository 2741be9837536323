"""The one path by which every benchmark runs: check, ask, finish, report."""

import sys
from collections.abc import Sequence
from pathlib import Path

from telecine.evals.backends.connection import Connection, connect
from telecine.evals.changes import Changes
from telecine.evals.group import Group
from telecine.evals.previews import save_previews
from telecine.evals.report.files import write_report
from telecine.evals.report.notices import describe_changes
from telecine.evals.report.report import Report
from telecine.evals.report.terminal import plain
from telecine.evals.store import RunFolder
from telecine.evals.task import Benchmark


async def evaluate(benchmark: Benchmark, out: Path) -> Report:
    async with connect(benchmark.target) as connection:
        return await evaluate_on(connection, benchmark, out)


async def evaluate_on(connection: Connection, benchmark: Benchmark, out: Path) -> Report:
    await benchmark.check(connection)
    settings = {"benchmark": benchmark.name, **benchmark.settings()}
    with connection.open_run(out, settings, title=benchmark.title, data=benchmark.origin) as folder:
        groups = await benchmark.groups(connection, folder)
        await _follow_data(benchmark, groups, folder, connection)
        await connection.run(groups, folder, "questions")
        await benchmark.finish(folder)
        try:
            await save_previews(connection.router, groups, folder, benchmark.preview_frames)
        finally:
            report = write_report(folder)
    return report


async def _follow_data(
    benchmark: Benchmark, groups: Sequence[Group], folder: RunFolder, connection: Connection
) -> None:
    """Leaves the folder with only what still holds for the data. Each step is safe to repeat."""
    changes, settings = Changes(groups, folder, connection.router), benchmark.settings()
    await changes.refuse_other_data()
    await changes.withdraw_answers()
    has_new_questions = bool(folder.changed_settings(settings))
    if has_new_questions or any(record.changed for record in folder.latest.values()):
        for pattern in benchmark.outputs:
            for file in folder.path.glob(pattern):
                file.unlink()
    benchmark.discard_stale(folder)
    await changes.reuse_answers()
    if has_new_questions:
        folder.metadata.data = benchmark.origin
        folder.replace_settings(settings)
    if withdrawn := [record for record in folder.latest.values() if record.changed]:
        told = f"Asking {len(withdrawn)} questions again: {describe_changes(withdrawn)}."
        print(plain(told), file=sys.stderr)
