"""What a benchmark provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from telecine.errors import TelecineError
from telecine.evals.options import Target
from telecine.evals.registry import BENCHMARKS, benchmark_class
from telecine.evals.scoring import Scorecard
from telecine.evals.store import Run, RunFolder

if TYPE_CHECKING:
    from telecine.evals.backends.connection import Connection
    from telecine.evals.group import Group


class Benchmark(ABC):
    """A benchmark turns its data into queries, and a run's answers into a scorecard."""

    name: ClassVar[str]  # Its key in the registry.
    options_type: ClassVar[type[Any]]  # The model that gives its command's flags.
    data_help: ClassVar[str] = "The data set."
    examples: ClassVar[Sequence[str]] = ("DATA --out runs/first",)  # For its command's help.
    # Patterns of the files that `finish` writes. They are deleted when the data changes.
    outputs: ClassVar[Sequence[str]] = ()

    title: str
    origin: str  # Where the questions came from.
    target: Target  # The model that answers.
    preview_frames: int = 8

    @abstractmethod
    def __init__(self, data: Path, options: Any) -> None:
        """Reads the data, and raises any mistake that can be found without a server."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that decides the answers, but the model. A run resumes only if none has changed."""

    async def check(self, connection: "Connection") -> None:  # noqa: B027
        """Raises whatever would otherwise stop the run part-way."""

    @abstractmethod
    async def groups(self, connection: "Connection", folder: RunFolder) -> Sequence["Group"]:
        """The questions. Work done here is not timed."""

    def discard_stale(self, folder: RunFolder) -> None:  # noqa: B027
        """Before any question is asked, discards what was made from answers that are gone."""

    async def finish(self, folder: RunFolder) -> None:  # noqa: B027
        """Writes all that `score` will need besides the answers."""

    @classmethod
    @abstractmethod
    def score(cls, run: Run) -> Scorecard:
        """Scores a finished run from its folder alone."""


def score_run(run: Run) -> Scorecard:
    name = run.settings.get("benchmark", "")
    if name not in BENCHMARKS:
        raise TelecineError(f"{run.path} is a run of {name!r}, which this telecine does not have")
    return benchmark_class(name).score(run)
