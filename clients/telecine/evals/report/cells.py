"""Figures as text. Every score is shown out of 100."""

from telecine.evals.scoring import Cell
from telecine.evals.stats import SIGNIFICANCE, Difference, Estimate


def format_value(estimate: Estimate) -> str:
    return _number(estimate, estimate.value)


def format_ci(estimate: Estimate) -> str:
    """The confidence interval, and for a difference the p-value."""
    parts = []
    if estimate.low is not None and estimate.high is not None:
        parts.append(f"{_number(estimate, estimate.low)} to {_number(estimate, estimate.high)}")
    if isinstance(estimate, Difference) and estimate.p_value is not None:
        p = estimate.p_value
        if p < SIGNIFICANCE:
            p = min(p, SIGNIFICANCE - 0.001)  # Rounded up, it would contradict the interval.
        parts.append("p<0.001" if p < 0.001 else f"p={p:.3f}")
    return ", ".join(parts)


def format_cell(cell: Cell) -> str:
    if not isinstance(cell, Estimate):
        return "-" if cell is None else cell
    value, interval = format_value(cell), format_ci(cell)
    return f"{value} ({interval})" if interval else value


def _number(estimate: Estimate, value: float) -> str:
    return f"{100 * value:+.1f}" if isinstance(estimate, Difference) else f"{100 * value:.1f}"
