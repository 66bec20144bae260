"""The rows of JSON Lines and of JSON arrays, one at a time.

`datasets` would give all rows the columns and types of the first ones, and load an array whole.
"""

import json
import re
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from rankfold.data.characters import PIECE_CHARACTERS, checked_text, open_text
from rankfold.data.long_text import MAX_ROW_CHARACTERS, LongStrings, too_long
from rankfold.errors import InputError

# Files that were joined end to end have a byte-order mark in the middle.
_BLANK = " \t\r\n\ufeff"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_DECODER = json.JSONDecoder()


def _row(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"text": value}


def line_blocks[AnyStr: (bytes, str)](file: IO[AnyStr], first: AnyStr) -> Iterator[AnyStr]:
    """A line in blocks. `first` is what `file.readline(PIECE_CHARACTERS)` gave."""
    yield (block := first)
    while len(block) == PIECE_CHARACTERS and block[-1:] not in ("\n", b"\n"):
        yield (block := file.readline(PIECE_CHARACTERS))


def parse_line(blocks: Iterator[str], place: str) -> dict[str, Any] | None:
    """None for a blank line."""
    line, second, strings = next(blocks, ""), next(blocks, None), LongStrings()
    try:
        if second is not None:
            kept, size = [], 0
            for block in strings.take_out(chain([line, second], blocks)):
                kept.append(block)
                if (size := size + len(block)) > MAX_ROW_CHARACTERS:
                    raise too_long(place)
            line = "".join(kept)
        line = line.strip().lstrip(_BLANK)
        return _row(strings.put_back(json.loads(line))) if line else None
    except json.JSONDecodeError as error:
        raise InputError(f"{place} is not JSON: {error.msg}, at column {error.colno}") from None


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with open_text(path) as file:
        for number, first in enumerate(iter(partial(file.readline, PIECE_CHARACTERS), ""), 1):
            if (row := parse_line(line_blocks(file, first), f"line {number}")) is not None:
                yield row


class _Document:
    """JSON values that may span lines, read through a buffer that holds little more than one of them."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._strings = LongStrings()
        self._blocks = self._strings.take_out(blocks)
        self._text, self._at, self._first_line = "", 0, 1

    def _place(self, at: int) -> str:
        line = self._first_line + self._text.count("\n", 0, at)
        return f"line {line}"

    def _read_more(self) -> bool:
        """Doubles what is buffered, so that a long row is parsed only a few times."""
        added, unread = "", len(self._text) - self._at
        for block in self._blocks:
            if len(added := added + block) > unread:
                break
        self._first_line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + added, 0
        return bool(added)

    def _peek(self) -> str:
        while not (match := _NOT_BLANK.search(self._text, self._at)):
            if not self._read_more():
                return ""
        self._at = match.start()
        return match[0]

    def _skip(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self._at += 1
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # Strings arrive whole, so the buffer's end can split only a number or a word such as `false`.
                cut_off, place = error.pos > len(self._text) - 32, self._place(error.pos)
                if cut_off and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise too_long(f"the row at {self._place(self._at)}") from None
                if not (cut_off and self._read_more()):
                    raise InputError(f"{place} is not JSON: {error.msg}") from None
            else:
                if end < len(self._text):
                    self._at = end
                    return self._strings.put_back(value)
                if not self._read_more():
                    raise InputError(f"it is cut off at {self._place(len(self._text))}")

    def __iter__(self) -> Iterator[Any]:
        if not self._skip("["):
            while self._peek():
                yield self._value()
            return
        while not self._skip("]"):
            yield self._value()
            if not self._skip(",") and self._peek() != "]":
                raise InputError(f"{self._place(self._at)} is not JSON: the array needs a `,` or a `]`")
        if self._peek():
            raise InputError(
                f"{self._place(self._at)} follows the end of the array; save one array, or one object a line"
            )


def has_a_row_a_line(path: Path) -> bool:
    with open_text(path) as file:
        head = checked_text(file.read(PIECE_CHARACTERS))
    first, _, others = head.strip(_BLANK).partition("\n")
    if not others:
        return not first.startswith("[")
    try:
        json.loads(first)
    except ValueError:
        return False
    return True


def json_rows(path: Path) -> Generator[dict[str, Any], None, None]:
    if has_a_row_a_line(path):
        yield from _lines(path)
        return
    with open_text(path) as file:
        yield from map(_row, _Document(iter(partial(file.read, PIECE_CHARACTERS), "")))
