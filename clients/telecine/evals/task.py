"""What a benchmark provides, and how a run finds its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from telecine.errors import TelecineError
from telecine.evals.scoring import Scorecard
from telecine.evals.store import Run, RunFolder

if TYPE_CHECKING:
    from telecine.evals.backends.connection import Connection
    from telecine.evals.group import Group

# By the "benchmark" setting: the module whose `findings(run)` reads such a run.
BENCHMARKS = {
    "video-mme": "telecine.evals.tasks.video_mme.findings",
    "contextual": "telecine.evals.tasks.contextual.findings",
}


class Benchmark(ABC):
    title: str
    data: str  # Where the questions came from.

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All but the model that decides the answers. A run resumes only if none has changed."""

    async def check(self, connection: "Connection") -> None:  # noqa: B027
        """Raises whatever would otherwise stop the run part-way."""

    @abstractmethod
    async def groups(self, connection: "Connection", folder: RunFolder) -> Sequence["Group"]:
        """The questions. Work done here is not timed."""

    @abstractmethod
    async def finish(self, folder: RunFolder) -> None:
        """Writes all that `findings` will need besides the answers."""


def read_findings(run: Run) -> Scorecard:
    if not (module := BENCHMARKS.get(name := run.settings.get("benchmark", ""))):
        raise TelecineError(f"{run.path} is a run of {name!r}, which this telecine does not have")
    findings: Scorecard = import_module(module).findings(run)
    return findings


def finished_file(run: Run, name: str) -> Path:
    if not (run.path / name).exists():
        raise TelecineError(f"{run.path} is not finished: run its command again to resume")
    return run.path / name
