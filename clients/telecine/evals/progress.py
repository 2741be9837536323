"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

_LOG_EVERY_SECONDS = 30


class ProgressBar:
    def __init__(self, done: int, total: int, label: str) -> None:
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
        self._bar = Progress(*columns, console=Console(stderr=True), speed_estimate_period=600)
        self._task = self._bar.add_task(label, completed=done, total=total)
        self._logged = time.monotonic()

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    def advance(self) -> None:
        self._bar.advance(self._task)
        now, console = time.monotonic(), self._bar.console
        if not console.is_terminal and now - self._logged > _LOG_EVERY_SECONDS:
            self._logged = now
            console.print(self._bar.get_renderable())
