"""The terminal's tables."""

from rich import box
from rich.table import Column, Table
from rich.text import Text


def plain(text: str) -> Text:
    """Users' text, with no effect as markup or as terminal control codes."""
    return Text("".join(c if c.isprintable() else " " for c in text))


def table(title: str, first: str, *others: str, caption: str = "") -> Table:
    return Table(
        Column(plain(first), overflow="fold"),
        *(Column(plain(name), justify="right", overflow="fold") for name in others),
        title=plain(title),
        caption=plain(caption) if caption else None,
        title_justify="left",
        caption_justify="left",
        box=box.SIMPLE_HEAD,
        min_width=72,
        padding=(0, 1, 0, 0),
    )
