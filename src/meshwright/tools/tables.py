"""Tables as plain text."""

import sys
from collections.abc import Container, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def format_table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Align the columns, those in `right` to the right. A cell is never wrapped or read as markup."""
    columns = [Column(justify="right" if index in right else "left") for index in range(len(rows[0]))]
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*(Text("".join(c if c.isprintable() else "?" for c in cell)) for cell in row))
    lines = Console(width=sys.maxsize).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
