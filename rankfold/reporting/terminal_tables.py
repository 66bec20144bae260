"""Tables and lines for a terminal. `status` prints these, so nothing here may import torch."""

from collections.abc import Sequence
from itertools import chain

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankfold.errors import plain
from rankfold.reporting.figures import Row, Section


def table(header: list[str], rows: Sequence[Sequence[str]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for position, title in enumerate(header):
        result.add_column(Text(title), justify="right" if position else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(plain(cell)) for cell in row))  # here, so that the columns are measured right
    return result


def unbroken(line: str, style: str = "") -> Text:
    """The terminal wraps it, so that a path or a command can be copied whole."""
    return Text(line, style=style, no_wrap=True, overflow="ignore")


def sectioned_table(header: Row, parts: Sequence[Section]) -> RenderableType:
    """A section's name has a line to itself, so that a long one widens no column."""
    rows = [[[plain("  " * bool(part.name) + row.name), *row[1:]] for row in part.rows] for part in parts]
    widths = [max(map(cell_len, column)) for column in zip(header, *chain(*rows), strict=True)]

    def line(cells: Sequence[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for width, cell in zip(widths, cells, strict=True)]
        figures = (gap + cell for gap, cell in zip(gaps[1:], cells[1:], strict=True))
        return "  ".join([cells[0] + gaps[0], *figures]).rstrip()

    lines = [unbroken(line(header), "bold")]
    for part, own in zip(parts, rows, strict=True):
        lines += [unbroken(f"{part.name}: {part.note}" if part.note else part.name)] * bool(part.name)
        lines += [unbroken(line(cells)) for cells in own]
    return Group(*lines)
