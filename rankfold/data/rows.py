"""From the rows of a table to text: which column holds it, and how a conversation is written out."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rankfold.data.chat import Chat
from rankfold.errors import InputError

Row = Mapping[str, Any]

GAP = "\n\n"
IMAGE_COLUMNS = ("image", "images", "image_path")
_OBVIOUS = ("messages", "text", "content")
_NAME_ONE = "name one, as in `data: {path: ..., column: NAME}`"


def _is_prose(cell: Any) -> bool:
    return isinstance(cell, list | dict) or (isinstance(cell, str) and any(map(str.isalpha, cell)))


def _filled(record: Row) -> dict[str, Any]:
    # Arrow gives each message the keys of all the others, and templates test for keys.
    return {key: value for key, value in record.items() if value is not None}


def cleaned(text: str) -> str:
    # JSON can hold half of a surrogate pair, which no tokenizer takes.
    return text.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


def parse_row(line: str, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{place} is not JSON: {error.msg}, at column {error.colno}") from None
    return row if isinstance(row, dict) else {"text": row}


class RowReader:
    def __init__(self, column: str | None, tokenizer: Any) -> None:
        self._column, self._tokenizer, self._chat = column, tokenizer, Chat(tokenizer)
        self.has_chat = False

    def named(self, columns: Iterable[str]) -> list[str]:
        """Those of `columns` that hold text by their name, the best first."""
        names = list(columns)
        if self._column in names:
            return [name for name in names if name == self._column]
        wanted = [self._column.casefold()] if self._column else _OBVIOUS
        return [name for want in wanted for name in names if name.strip().casefold() == want]

    def columns(self, first: Sequence[Row]) -> list[str]:
        """The columns to read, judged by a table's first rows."""
        names = list(dict.fromkeys(name for row in first for name in row))
        if named := self.named(names):
            return named
        listing = ", ".join(f"`{name[:40]}`" for name in names[:30])
        if self._column:
            raise InputError(f"there is no column `{self._column}`; the columns are {listing}")
        prose = [name for name in names if any(_is_prose(row.get(name)) for row in first)]
        # A long name is the first row of a table that has no header.
        if len(prose) != 1 or not re.fullmatch(r"[\w.-]{1,40}( \w{1,20})?", prose[0]):
            raise InputError(f"no column is clearly the text. The columns are {listing}; {_NAME_ONE}")
        return prose

    def text(self, row: Row, columns: Iterable[str]) -> str:
        """Empty for a blank row."""
        for column in columns:
            cell = row.get(column)
            if isinstance(cell, str) and column.strip().casefold() == "messages":
                with suppress(ValueError):
                    cell = json.loads(cell)
            if isinstance(cell, list) and cell:
                cell = self._conversation(cell, row.get("tools"), column)
            elif isinstance(cell, dict | bytes):
                raise InputError(f"the column `{column}` holds neither text nor messages; {_NAME_ONE}")
            if cell not in (None, []) and (text := str(cell)).strip():
                return cleaned(text)
        return ""

    def _conversation(self, messages: list[Any], tools: Any, column: str) -> str:
        if not all(isinstance(message, dict) and message.get("role") for message in messages):
            raise InputError(
                f"the column `{column}` holds lists, but not of messages with a `role` and a `content`; "
                "save one text or one conversation in each row"
            )
        if not self._tokenizer.chat_template:
            raise InputError(
                f"the column `{column}` holds conversations, and the model has no chat template; "
                "give plain text, or use the model's chat variant"
            )
        self.has_chat = True
        conversation = [{"content": ""} | _filled(message) for message in messages]
        try:
            return self._chat.render(conversation, tools=tools if tools and isinstance(tools, list) else None)
        except Exception as error:  # A template is the model's own code, and may raise anything.
            raise InputError(f"the model's chat template refuses {str(messages)[:120]}: {error}") from None
