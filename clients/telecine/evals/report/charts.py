"""The geometry of the page's charts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from telecine.evals.scoring import Table
from telecine.evals.stats import Estimate


class Spoke(NamedTuple):
    label: str
    x: float
    y: float


class Radar(NamedTuple):
    """A radar chart, on a circle of radius 100."""

    spokes: list[Spoke]
    shapes: dict[str, list[tuple[float, float]]]


def series(table: Table) -> list[int]:
    """The columns that hold figures."""
    columns = range(1, len(table.columns))
    return [n for n in columns if any(isinstance(row[n], Estimate) for row in table.rows)]


def radar(table: Table) -> Radar | None:
    """Returns None if a figure is missing, which the shape would show as a zero."""
    spokes = []
    for turn, row in enumerate(table.rows):
        angle = math.tau * turn / len(table.rows)
        spokes.append(Spoke(str(row[0]), 100 * math.sin(angle), -100 * math.cos(angle)))
    shapes = {}
    for column in series(table):
        cells = [row[column] for row in table.rows]
        values = [max(cell.value, 0) for cell in cells if isinstance(cell, Estimate)]
        if len(values) < len(cells):
            return None
        shapes[table.columns[column]] = [
            (round(spoke.x * value, 1), round(spoke.y * value, 1))
            for spoke, value in zip(spokes, values, strict=True)
        ]
    return Radar(spokes, shapes)


def ticks(values: Sequence[float]) -> list[float]:
    """Round numbers from 0 to just past the largest value."""
    largest = max(values, default=0) or 1
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if unit * size * 5 >= largest)
    return [step * count for count in range(int(largest / step) + 2)]
