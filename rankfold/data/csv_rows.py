"""The rows of a CSV file. Where the header or the quoting can be read in two ways, the file is refused."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rankfold.data.characters import PIECE_CHARACTERS, checked_text, open_text
from rankfold.data.fields import COLUMN_NAME, REPLY_COLUMNS, Row, listed
from rankfold.data.long_text import MAX_ROW_CHARACTERS, spilled
from rankfold.errors import InputError

Known = Callable[[list[str]], list[str]]

_HEAD_ROWS = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a single column, a comma is part of the text
# How spreadsheets, R, SQL and pandas write a missing value.
_NULLS = {"", "#N/A", "#N/A N/A", "#NA", "<NA>", "N/A", "n/a", "NA", "NULL", "null", "None", "NaN", "nan"}
_QUOTING = 'put a cell that holds a separator, a line break or a " in quotes, and double each " inside it'


@dataclass(frozen=True)
class _Header:
    """A row near the top, split by one separator, as a candidate for the header."""

    line: int  # its last
    separator: str
    cells: list[str]
    fits: bool  # whether rows follow, and most of them have as many cells

    def __str__(self) -> str:
        return f"line {self.line} ({listed(self.cells)})"


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(_SEPARATORS + " ")


def _candidates(head: str) -> list[_Header]:
    """From the top down, and within a row from the most cells to the fewest."""
    found = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        filled = ((reader.line_num, cells) for cells in reader if not _is_blank(cells))
        rows = list(islice(filled, 2 * _HEAD_ROWS))
        for number, (line, cells) in enumerate(rows[:_HEAD_ROWS], 1):
            fits = 2 * sum(len(row) == len(cells) for _, row in rows[number:]) > len(rows) - number
            found.append(_Header(line, separator, [cell.strip() for cell in cells], fits))
    return sorted(found, key=lambda row: (row.line, -len(row.cells)))


def _find_header(head: str, known: Known) -> _Header | None:
    """The first row, unless only titles stand above a row that names a known column."""
    if not (rows := _candidates(head)):
        return None
    top = [row for row in rows if row.line == rows[0].line]
    first = next((row for row in top if known(row.cells)), None) or max(top, key=lambda row: len(row.cells))
    if known(first.cells) and len(first.cells) > 1:
        return first
    tables = [row for row in rows if any(row.cells[1:]) and row.fits]
    below = [row for row in rows if row.line > first.line and row.fits and known(row.cells)]
    named = next((row for row in below if len(row.cells) > 1), None)
    if named is None and not known(first.cells):
        named = next(iter(below), None)
    if named is None:
        if len(first.cells) == 1 and not known(first.cells) and tables and _is_regular(tables[0], rows):
            raise InputError(f"{listed(first.cells)} looks like a title above the header; set `column`")
        return first
    rivals = [row for row in tables if row.line < named.line]
    if known(first.cells) or (len(named.cells) == 1 and COLUMN_NAME.fullmatch(first.cells[0])):
        rivals.append(first)
    if rivals:
        raise InputError(
            f"the header could be {rivals[0]} or {named}; set `column` to the text's column in the first, "
            "or delete the lines above the second"
        )
    return named


def _is_regular(header: _Header, rows: list[_Header]) -> bool:
    """Whether all rows but the first are as wide as `header`."""
    return all(
        len(row.cells) == len(header.cells)
        for row in rows
        if row.separator == header.separator and row.line > rows[0].line
    )


def _swallows_rows(lines: list[str], cells: list[str], separator: str) -> bool:
    """Whether each line of a row that spans several is also a whole row, as between two stray quotes."""
    rows = [line.rstrip("\n").split(separator) for line in lines if line.strip()]
    if len(cells) == 1 or len(rows) == 1 or any(len(row) != len(cells) for row in rows):
        return False
    # Prose has commas and semicolons too, so a column must also look alike in all lines, as ids do.
    shapes = ({re.sub(r"\d+", "0", cell) for cell in column} for column in zip(*rows, strict=True))
    return separator == "\t" or any(len(shape) == 1 and shape != {""} for shape in shapes)


def _rows(lines: Iterable[str], header: _Header) -> Iterator[list[str]]:
    width, current = len(header.cells), list[str]()

    def recorded() -> Iterator[str]:
        for line in islice(lines, header.line, None):
            current.append(line)
            yield line

    separator = header.separator if width > 1 else _NO_SEPARATOR
    number = header.line + 1
    try:
        for cells in csv.reader(recorded(), delimiter=separator, skipinitialspace=True, strict=True):
            if len(current) > 1 and _swallows_rows(current, cells, separator):
                raise InputError(
                    f"lines {number} to {number + len(current) - 1} could be one row, or several with a "
                    f"stray quote mark; if it is one, save the file as .jsonl, and otherwise {_QUOTING}"
                )
            if len(cells) == width or (len(cells) > width and _is_blank(cells[width:])):
                yield cells
            elif not _is_blank(cells):
                raise InputError(f"Expected {width} fields in line {number}, saw {len(cells)}; {_QUOTING}")
            number += len(current)
            current.clear()
    except csv.Error as error:
        raise InputError(f"the row at line {number} has a stray quote mark ({error}); {_QUOTING}") from None


def csv_rows(path: Path, known: Known) -> Iterator[Row]:
    """`known` picks, from a row's cells, those that name a column to read."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        if not (header := _find_header(checked_text(file.read(PIECE_CHARACTERS)), known)):
            return
        for name in known(header.cells):
            if header.cells.count(name) > 1:
                raise InputError(f"two columns are named `{name}`; rename one")
        names = [
            name if name not in header.cells[:index] else f"{name}.{index}"
            for index, name in enumerate(header.cells)
        ]
        # "None" can be the answer to a question. Fixed-width exports pad their cells with NULs.
        nulls = [{""} if name.casefold() in REPLY_COLUMNS else _NULLS for name in names]
        file.seek(0)
        for cells in _rows(file, header):
            if cells[: len(names)] != header.cells:  # files that were joined end to end repeat it
                yield {
                    name: None if cell in null else spilled(cell.rstrip("\0"))
                    for name, null, cell in zip(names, nulls, cells, strict=False)
                }
