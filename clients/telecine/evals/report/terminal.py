"""Reports on standard output."""

from collections.abc import Iterable, Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from telecine.evals.report.cells import format_cell
from telecine.evals.scoring import Table

_WIDTH_IN_A_FILE = 140


def plain(text: str) -> Text:
    """Users' text, with no effect as markup or as terminal control codes."""
    return Text("".join(c if c.isprintable() else " " for c in text))


def show(title: str, subject: str, notices: Sequence[str], tables: Iterable[Table]) -> None:
    console = Console()
    for notice in notices:
        console.print(plain(notice), style="bold red", soft_wrap=True)
    console.print(plain(title), style="bold", soft_wrap=True)
    console.print(plain(subject), soft_wrap=True, end="\n\n")
    show_tables(tables)


def show_tables(tables: Iterable[Table]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    for table in tables:
        if table.rows and not table.is_detail:
            console.print(_drawn(table), "")


def _drawn(table: Table) -> rich.table.Table:
    first, *others = map(plain, table.columns)
    drawn = rich.table.Table(
        rich.table.Column(first, overflow="fold"),
        *(rich.table.Column(name, justify="right", overflow="fold") for name in others),
        title=plain(table.title),
        caption=plain(table.caption) if table.caption else None,
        title_justify="left",
        caption_justify="left",
        show_header=any(table.columns),
        box=rich.box.SIMPLE_HEAD,
        min_width=72,
        padding=(0, 1, 0, 0),
    )
    for row in table.rows:
        drawn.add_row(*(plain(format_cell(cell)) for cell in row))
    return drawn
