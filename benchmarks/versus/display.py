"""The summary as text, and as a chart."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_VERDICTS = {True: "met", False: "missed", None: "not the same work"}
_OURS, _OTHERS, _INK = "#2563eb", "#b4bcc8", "#1f2937"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "versus", "font.size": 9, "text.color": _INK}


def lines(summary: dict[str, Any]) -> Iterator[str]:
    for case in summary["cases"]:
        yield _heading(case)
        for name, row in case["rows"].items():
            if seconds := row.get("seconds"):
                spread = "{min:.2f} to {max:.2f}, n={runs}".format(**seconds)
                yield f"  {name:14}{seconds['median']:8.2f} s ({spread})  {_verdict(row)}".rstrip()
            yield from (
                f"  {name:14}{why}: {row[why]}" for why in ("skipped", "failed") if why in row
            )
            yield from (f"  {name:14}NOT THE SAME WORK: {fault}" for fault in row.get("faults", ()))


def write_chart(summary: dict[str, Any], path: Path) -> None:
    """A panel for each case, on its own linear scale. Whiskers span the runs."""
    panels = [
        (_heading(case), rows)
        for case in summary["cases"]
        if (rows := {name: row for name, row in case["rows"].items() if "seconds" in row})
    ]
    if not panels:
        return
    bars = [len(rows) for _, rows in panels]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8, 0.22 * sum(bars) + 0.36 * len(bars) + 0.3), layout="constrained")
        column = figure.subplots(len(bars), squeeze=False, height_ratios=bars)[:, 0]
        for axes, (heading, rows) in zip(column, panels, strict=True):
            _draw(axes, heading, rows)
        footnote = (
            "Median seconds; each panel has its own scale. {cores} cores of {cpu}; GPU: {gpu}."
        )
        figure.supxlabel(footnote.format(**summary["hardware"]), fontsize=8)
        figure.savefig(path, metadata={"Date": None})


def _draw(axes: Axes, heading: str, rows: dict[str, Any]) -> None:
    longest = max(row["seconds"]["max"] for row in rows.values())
    for place, row in enumerate(rows.values()):
        seconds = row["seconds"]
        axes.barh(place, seconds["median"], 0.75, color=_OTHERS if place else _OURS)
        axes.hlines(place, seconds["min"], seconds["max"], _INK, linewidth=0.8)
        label = f"{seconds['median']:.3g} s   {_verdict(row)}".rstrip()
        axes.text(seconds["max"] + longest / 50, place, label, va="center")
    axes.set_title(heading, loc="left", fontsize=9, fontweight="bold", pad=3)
    axes.set(xlim=(0, 2.5 * longest), ylim=(len(rows) - 0.5, -0.5), xticks=[], frame_on=False)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.tick_params(length=0)


def _heading(case: dict[str, Any]) -> str:
    size = f"{case['frames']} frames" if case["frames"] else f"{case['max_tokens']} tokens"
    return f"{case['title']}: {Path(case['model']).name}, {size}"


def _verdict(row: dict[str, Any]) -> str:
    if "ratio" not in row:
        return _VERDICTS[None] if row["faults"] else ""
    return f"ratio {row['ratio']:.2f}; {row['target']}: {_VERDICTS[row['met']]}"
