"""Times calls, and sums up repeated figures."""

import statistics
import time
from collections.abc import Callable, Sequence


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def spread(values: Sequence[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: round(value, 4) for name, value in figures.items()} | {"runs": len(values)}
