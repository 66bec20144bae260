"""The field names that people save text and chats under, and the messages that they stand for."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from rankfold.data.long_text import LongText
from rankfold.errors import InputError

Row = Mapping[str, Any]
Message = dict[str, Any]

# The first that a row fills is read.
TEXT_COLUMNS = ("messages", "text", "content", "conversations", "conversation")
# Failing those, a row with one of each is a user's turn and the reply.
PROMPT_COLUMNS = ("instruction", "context", "input", "prompt", "question")
REPLY_COLUMNS = ("output", "response", "completion", "answer")
SYSTEM_COLUMNS = ("system", "system_prompt")
IMAGE_COLUMNS = ("image", "images", "image_path")
# Anything longer is a cell in the first row of a table that has no header.
COLUMN_NAME = re.compile(r"[\w.-]{1,40}( \w{1,20})?")

_ROLES = {"human": "user", "gpt": "assistant"}
_CONTENT_KEYS = ("content", "text", "value")
# Parts of a turn that are not its text, and that a template may or may not write.
CALL_KEYS = ("tool_calls", "function_call")
SIDE_KEYS = (*CALL_KEYS, "reasoning_content", "reasoning", "thinking")
_NUMBER = re.compile(r"[\W\d_]*(\d[eETZ][\W\d]*Z?)?")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name[:40]}`" for name in list(names)[:30])


def is_filled(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(cell) and not cell.isspace()
    # pandas writes a missing value as NaN, which differs from itself.
    return cell not in (None, []) and cell == cell


def has_words(cell: Any) -> bool:
    """Numbers, dates and flags have none."""
    if isinstance(cell, str):
        return not _NUMBER.fullmatch(cell)
    return isinstance(cell, list | dict | LongText) and bool(cell)


def has_prose(cell: Any) -> bool:
    """More than an id or a label."""
    if isinstance(cell, list | dict):
        return any(map(has_prose, cell.values() if isinstance(cell, dict) else cell))
    if isinstance(cell, str):
        return has_words(cell) and (" " in cell.strip() or not cell.isascii())
    return isinstance(cell, LongText)


def parsed(cell: Any) -> Any:
    """A CSV file holds a list as JSON or, if pandas wrote it, as a Python literal."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                if isinstance(value := parse(cell.strip()), list):
                    return value
    return cell


def as_message(turn: Any) -> Message:
    """With `role` and `content`, under whichever of the usual names they were saved."""
    # Arrow gives each message the keys of all the others, and templates test for keys.
    fields = (
        {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    )
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str):
        raise InputError("its messages need a `role` and a `content` each, or `from` and `value`")
    contents = {key: fields.pop(key) for key in _CONTENT_KEYS if key in fields}
    filled = [key for key, value in contents.items() if is_filled(value)]
    if any(contents[key] != contents[filled[0]] for key in filled):
        raise InputError(f"a message has different texts in {listed(filled)}; keep one")
    if not filled and not fields.keys() & set(SIDE_KEYS):
        others = [
            key for key in fields if key != "name" and not key.endswith("id") and has_words(fields[key])
        ]
        if others and (not contents or any(has_prose(fields[key]) for key in others)):
            raise InputError(f"a message has {listed(others)} and no `content`; rename the key with its text")
    content = contents[filled[0]] if filled else contents.get("content", "")
    role = (
        role.strip().casefold() if role.strip().casefold() in (*_ROLES, *_ROLES.values(), "system") else role
    )
    return {"role": _ROLES.get(role, role), "content": content, **fields}
