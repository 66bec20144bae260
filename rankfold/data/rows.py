"""From rows to text. Each row is read by its own fields, and counted. docs/data.md states the rule."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from rankfold.data.characters import PIECE_CHARACTERS, checked_text, cleaned
from rankfold.data.chat import Chat
from rankfold.data.fields import (
    COLUMN_NAME,
    IMAGE_COLUMNS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    SYSTEM_COLUMNS,
    TEXT_COLUMNS,
    Message,
    Row,
    as_message,
    has_prose,
    has_words,
    is_filled,
    listed,
    parsed,
)
from rankfold.data.long_text import LongText, rendered, spilled
from rankfold.errors import InputError

GAP = "\n\n"
# Large corpora are read up to a whole number of batches, so another size would change their draw.
BATCH_ROWS = 64
_BATCH_CHARACTERS = 4 << 20
_ROWS_TO_FIND_COLUMN = 100_000
_ROWS_TO_JUDGE = 8
_NAME_ONE = "name one, as in `data: {path: ..., column: NAME}`"
_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
# Without these, a question and its answer are not the whole conversation.
_UNREAD_TURNS = ("choices", "options", "history")


@dataclass
class Tally:
    """What became of the rows, for the log."""

    used: Counter[tuple[str, ...]] = field(default_factory=Counter)  # by the columns that were read
    skipped: int = 0
    skipped_with_prose: int = 0
    unread: dict[str, None] = field(default_factory=dict)  # other columns that hold prose or images

    def __str__(self) -> str:
        used = "; ".join(f"{count:,} from {listed(columns)}" for columns, count in self.used.most_common(5))
        text = f"{self.used.total():,} {'row' if self.used.total() == 1 else 'rows'} used" + (
            f" ({used})" if used else ""
        )
        text += f", {self.skipped:,} skipped as empty"
        if self.skipped_with_prose:
            text += f" ({self.skipped_with_prose:,} with prose in other columns)"
        return text + (f"; not read: {listed(self.unread)}" if self.unread else "")


def _among(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """In the order of `wanted`, and in any letter case."""
    folded = [(name.strip().casefold(), name) for name in names]
    return [name for want in wanted for key, name in folded if key == want]


def _unclear(names: Iterable[str]) -> InputError:
    return InputError(f"no column is clearly the text. The columns are {listed(names)}; {_NAME_ONE}")


def _turn(role: str, row: Row, columns: list[str]) -> list[Message]:
    """No message without `columns`."""
    for name in columns:
        if isinstance(row[name], list | dict | bytes):
            raise InputError(f"the column `{name}` holds neither text nor messages; {_NAME_ONE}")
    return [{"role": role, "content": GAP.join(str(row[name]) for name in columns)}] if columns else []


class RowReader:
    def __init__(self, column: str | None, tokenizer: Any) -> None:
        self._column, self._tokenizer, self._chat = column, tokenizer, Chat(tokenizer)
        self.has_chat, self.tally = False, Tally()
        self._layouts: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}

    def _layout(self, columns: Iterable[str]) -> tuple[list[str], list[str]]:
        """Those that hold a text or a chat by their name, the best first; and those of a prompt and reply."""
        if (names := tuple(columns)) not in self._layouts:
            if self._column:
                exact = [name for name in names if name == self._column]
                self._layouts[names] = exact or _among(names, [self._column.casefold()]), []
            else:
                prompt, reply = _among(names, PROMPT_COLUMNS), _among(names, REPLY_COLUMNS)
                self._layouts[names] = _among(names, TEXT_COLUMNS), prompt + reply if prompt and reply else []
        return self._layouts[names]

    def _filled(self, row: Row) -> list[str]:
        return [name for name in self._layout(row)[0] if is_filled(row[name])]

    def known(self, columns: Iterable[str]) -> list[str]:
        return list(chain(*self._layout(columns)))

    def in_header(self, cells: list[str]) -> list[str]:
        """The cells that mark a row of a CSV file as its header."""
        about_images = _among(cells, IMAGE_COLUMNS) and _among(cells, ("question", "caption"))
        return self.known(cells) or ([] if self._column else about_images)

    def other_column(self, first: Sequence[Row]) -> str | None:
        """If a table's first rows have no known column, the only one in which they hold words."""
        if self._column or not first or any(map(self.known, first)):
            return None
        names = list(dict.fromkeys(chain(*first)))
        worded = [name for name in names if any(has_words(row.get(name)) for row in first)]
        headless = any(name.isdigit() and int(name) for name in names)
        if len(worded) != 1 or headless or not COLUMN_NAME.fullmatch(worded[0]):
            raise _unclear(names)
        return worded[0]

    def _render(self, messages: list[Message], row: Row) -> str:
        self.has_chat = True
        tools = parsed(row.get("tools"))
        if tools and "tools" not in str(self._tokenizer.chat_template):
            self.tally.unread["tools"] = None
        return self._chat.render(messages, tools=tools if tools and isinstance(tools, list) else None)

    def _read_column(self, row: Row, column: str) -> tuple[list[str], str | LongText]:
        cell = row[column]
        if isinstance(cell, LongText) and _SAVED_MESSAGES.match(cell[:100]):
            cell = str(cell)
        if isinstance(cell, str) and (_SAVED_MESSAGES.match(cell) or cell == "[]"):
            if isinstance(turns := parsed(cell), list) and column.strip().casefold() != "text":
                cell = turns
            elif _among([column], ("messages", "conversations")):
                raise InputError(f"the messages in `{column}` are not valid JSON")
        if isinstance(cell, dict | bytes):
            raise InputError(f"the column `{column}` holds neither text nor messages; {_NAME_ONE}")
        if not isinstance(cell, list):
            return [column], cell if isinstance(cell, LongText) else str(cell)
        if not cell:
            return [column], ""
        first = as_message(cell[0])
        if not self._tokenizer.chat_template:
            raise InputError(
                f"the column `{column}` holds conversations, and the model has no chat template; "
                "give plain text, or use the model's chat variant. One that has only tekken.json needs its "
                "tokenizer.json and chat_template.jinja in place of that file"
            )
        system = [name for name in _among(row, SYSTEM_COLUMNS) if is_filled(row[name])]
        if self._column or first["role"] == "system":
            system = []

        def render(cells: Row) -> str:
            return self._render(_turn("system", cells, system) + list(map(as_message, cells[column])), row)

        return [*system, column], rendered({name: row[name] for name in system} | {column: cell}, render)

    def _read_pair(self, row: Row) -> tuple[list[str], str | LongText]:
        filled = [name for name in row if is_filled(row[name])]
        system, prompt, reply = (_among(filled, n) for n in (SYSTEM_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS))
        if len(reply) > 1 or _among(filled, _UNREAD_TURNS):
            raise _unclear(row)

        def render(cells: Row) -> str:
            turns = (
                _turn("system", cells, system)
                + _turn("user", cells, prompt)
                + _turn("assistant", cells, reply)
            )
            if self._tokenizer.chat_template:
                return self._render(turns, row)
            return "\n".join(turn["content"] for turn in turns)

        columns = system + prompt + reply
        return columns, rendered({name: row[name] for name in columns}, render)

    def _read(self, row: Row, other: str | None) -> tuple[list[str], str | LongText]:
        """The columns that were read, and their text."""
        columns, pair = self._layout(row)
        if filled := self._filled(row):
            rivals = [] if has_words(row[filled[0]]) else [n for n in filled + pair if has_words(row[n])]
            if rivals:
                raise InputError(f"`{filled[0]}` holds no words, and `{rivals[0]}` does; {_NAME_ONE}")
            return self._read_column(row, filled[0])
        if any(is_filled(row[name]) for name in pair):
            return self._read_pair(row)
        if not (self._column or columns or pair):
            if any(has_prose(cell) for name, cell in row.items() if name != other):
                raise _unclear(row)
            if other and is_filled(row.get(other)):
                return self._read_column(row, other)
        return [], ""

    def text(self, row: Row, other: str | None) -> str | LongText:
        """Empty for a blank row. `other` is the table's `other_column`."""
        columns, text = self._read(row, other)
        for name, cell in row.items():
            if name in columns or name in self.tally.unread or name == "tools":
                continue
            if has_prose(cell) or (name in IMAGE_COLUMNS and is_filled(cell)):
                self.tally.unread[name] = None
        if not is_filled(text):
            self.tally.skipped += 1
            self.tally.skipped_with_prose += has_prose(dict(row))
            return ""
        self.tally.used[tuple(columns)] += 1
        text = spilled(text) if isinstance(text, str) else text
        return cleaned(text) if isinstance(text, str) else text

    def _check_words(self, batch: Sequence[Row], first: bool) -> None:
        """A column may have a text's name and hold ids, counts or flags.

        Further down, a run of these is refused only if it is long, and its rows have prose elsewhere.
        """
        by_column = defaultdict(list)
        for row in [] if self._column else batch:
            if (
                (first or len(row) > 1)
                and (filled := self._filled(row))
                and not isinstance(row[filled[0]], list)
            ):
                by_column[filled[0]].append(row)
        for column, rows in by_column.items():
            judged = first and len(rows) >= _ROWS_TO_JUDGE
            numbers = sum(not has_words(row[column]) for row in rows) if judged else 0
            outdone = sum(not has_prose(row[column]) and has_prose(dict(row)) for row in rows)
            if max(numbers, outdone) > 0.75 * (len(rows) if first else BATCH_ROWS):
                raise InputError(
                    f"the column `{column}` holds numbers or labels, such as `{str(rows[0][column])[:40]}`. "
                    f"The columns are {listed(rows[0])}; {_NAME_ONE}"
                )

    def _texts(self, rows: Iterator[Row]) -> Iterator[str | LongText]:
        """One for each row."""
        other, settled, found, names, number = None, False, not self._column, dict[str, None](), 0
        while batch := list(islice(rows, BATCH_ROWS)):
            if first := not settled and any(is_filled(cell) for row in batch for cell in row.values()):
                other, settled = self.other_column(batch), True
            self._check_words(batch, first)
            if not found:
                found, names = any(map(self.known, batch)), names | dict.fromkeys(chain(*batch))
                if not found and number >= _ROWS_TO_FIND_COLUMN:
                    break
            for row in batch:
                number += 1
                try:
                    yield self.text(row, other)
                except InputError as error:
                    raise InputError(f"row {number}: {error}") from None
        if names and not found:
            raise InputError(f"there is no column `{self._column}`; the columns are {listed(names)}")

    def pieces(self, rows: Iterator[Row]) -> Iterator[str]:
        """A table's text: one piece for a batch of rows, or several where its rows are long."""
        gap, held, size = "", list[str](), 0
        for number, text in enumerate(self._texts(rows), 1):
            for piece in [text] if isinstance(text, str) else text:
                if piece:
                    held.append(gap + piece)
                    gap, size = "", size + len(piece)
                if size > (_BATCH_CHARACTERS if isinstance(text, str) else PIECE_CHARACTERS):
                    yield checked_text("".join(held))
                    held, size = [], 0
            gap = GAP if text else gap
            if held and number % BATCH_ROWS == 0:
                yield checked_text("".join(held))
                held, size = [], 0
        if held:
            yield checked_text("".join(held))
