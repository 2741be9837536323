"""Help pages with the options under headings, and examples at the end.

An option names its heading with typer's `rich_help_panel`. A command's docstring ends with a line
that reads "Example:" or "Examples:", and then one command a line.
"""

import re
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

_EXAMPLES_HEADING = re.compile(r"^Examples?:$", re.MULTILINE)


class Command(TyperCommand):
    """A command whose plain-text help is grouped. Typer groups only with rich, which is slow."""

    def __init__(self, name: str | None, *, help: str | None = None, **settings: Any) -> None:
        description, *examples = _EXAMPLES_HEADING.split(help or "")
        super().__init__(name, help=description.strip(), **settings)
        self.examples = [line.strip() for line in "".join(examples).strip().splitlines()]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            heading = getattr(parameter, "rich_help_panel", None) or "Options"
            if parameter.param_type_name == "argument":
                heading = "Arguments"
            if row := parameter.get_help_record(ctx):
                sections[heading].append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if not self.examples:
            return
        with formatter.section("Example" if len(self.examples) == 1 else "Examples"):
            for example in self.examples:
                formatter.write(f"  {example}\n")  # Not wrapped, so that it can be pasted.
