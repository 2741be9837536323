"""Markdown and CSV, in which users' and models' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from telecine.evals.files import write_text
from telecine.evals.report.cells import format_cell
from telecine.evals.scoring import Table


def markdown(title: str, subject: str, notices: Sequence[str], tables: Iterable[Table]) -> str:
    blocks = [f"# {_escaped(title)}", _escaped(subject)]
    blocks += [f"> **{_escaped(notice)}**" for notice in notices]
    for table in tables:
        lines = [
            [_escaped(name) for name in table.columns],
            ["---"] * len(table.columns),
            *([_escaped(format_cell(cell)) for cell in row] for row in table.rows),
        ]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        blocks += [f"## {_escaped(table.title)}", grid, _escaped(table.caption)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$#]", r"\\\g<0>", " ".join(text.split()))


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    sheet = io.StringIO()
    csv.writer(sheet).writerows([_escape_formula(cell) for cell in row] for row in (columns, *rows))
    # The byte-order mark is what makes Excel read it as UTF-8.
    write_text(path, "\ufeff" + sheet.getvalue())


def _escape_formula(cell: object) -> object:
    """Quotes text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
