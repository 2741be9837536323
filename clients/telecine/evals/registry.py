"""The benchmarks, by name. Listing them imports none of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from telecine.options import record

if TYPE_CHECKING:
    from telecine.evals.task import Benchmark


class Registration(NamedTuple):
    title: str
    path: str  # As "module:Class".


# The name is the benchmark's `telecine eval` command, and the "benchmark" setting of its runs.
BENCHMARKS = {
    "video-mme": Registration("Video-MME", "telecine.evals.tasks.video_mme.benchmark:VideoMME"),
    "contextual": Registration(
        "ConTextual", "telecine.evals.tasks.contextual.benchmark:ConTextual"
    ),
}


def benchmark_class(name: str) -> type["Benchmark"]:
    module, _, attribute = BENCHMARKS[name].path.partition(":")
    found: type[Benchmark] = getattr(import_module(module), attribute)
    return found


def default_settings(name: str | None) -> dict[str, Any]:
    """The defaults of a benchmark's recorded options. Empty if there is no such benchmark."""
    if name is None or name not in BENCHMARKS:
        return {}
    return record(benchmark_class(name).options_type())
