"""Reports on standard output."""

from collections.abc import Iterable, Sequence

from rich.console import Console

from telecine.evals import display
from telecine.evals.display import plain
from telecine.evals.report.cells import format_cell
from telecine.evals.scoring import Table

_WIDTH_IN_A_FILE = 140


def show(title: str, subject: str, notices: Sequence[str], tables: Iterable[Table]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    for notice in notices:
        console.print(plain(notice), style="bold red", soft_wrap=True)
    console.print(plain(title), style="bold", soft_wrap=True)
    console.print(plain(subject), soft_wrap=True, end="\n\n")
    for table in tables:
        if table.rows and not table.is_detail:
            drawn = display.table(table.title, *table.columns, caption=table.caption)
            drawn.show_header = any(table.columns)
            for row in table.rows:
                drawn.add_row(*(plain(format_cell(cell)) for cell in row))
            console.print(drawn, "")
